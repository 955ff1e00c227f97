"""The `compare` command: what changed between two models, or between two result files."""
