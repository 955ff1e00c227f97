"""Each framework's own profiler, and the way from what it reports back to the graph's nodes."""
