"""The clock, the order of rounds, and the statistics of the samples."""
