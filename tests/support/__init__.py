"""What the tests share. The benchmarks use `planted` too."""
