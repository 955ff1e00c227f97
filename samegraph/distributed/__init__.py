"""Data-parallel replicas of a backend, on one host or several."""
