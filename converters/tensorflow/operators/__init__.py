"""The canonical operators in TensorFlow, by family."""
