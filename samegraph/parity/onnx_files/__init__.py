"""Runs and inspects an ONNX file as it is, without the canonical graph."""
