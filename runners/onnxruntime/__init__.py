"""Runs programs in ONNX Runtime."""
