"""The networks, each defined once in PyTorch, and their export to ONNX."""
