"""Reads ONNX files into the canonical graph."""
