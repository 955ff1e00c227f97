"""Each framework's own engine for data parallelism."""
