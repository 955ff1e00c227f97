"""`verify --against`: compares an ONNX file with another model."""
