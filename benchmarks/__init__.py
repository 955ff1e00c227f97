"""Scripts that measure the figures in docs/reference/measurements.md."""
