"""This machine's devices, limits, signals and child processes."""
