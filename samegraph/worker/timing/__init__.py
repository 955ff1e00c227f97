"""The clock, and the other readings that a worker takes of its own program."""
