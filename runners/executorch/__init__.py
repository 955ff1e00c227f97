"""Inference on ExecuTorch, with its XNNPACK backend."""
