"""The checks that run in a backend's worker, against stored reference data."""
