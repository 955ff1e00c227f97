"""The worker that exports models and evaluates the reference, in PyTorch."""
