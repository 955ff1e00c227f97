"""This machine's devices, limits and child processes."""
