"""The canonical operators in PyTorch, by family."""
