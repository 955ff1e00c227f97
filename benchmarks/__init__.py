"""Scripts that measure the figures in docs/measurements.md."""
