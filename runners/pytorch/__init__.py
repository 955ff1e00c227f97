"""Runs programs in PyTorch."""
