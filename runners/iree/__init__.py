"""Inference on programs that IREE compiles for this CPU."""
