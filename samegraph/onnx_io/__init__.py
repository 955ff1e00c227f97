"""From an ONNX file to the canonical graph."""
