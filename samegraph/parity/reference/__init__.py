"""Computes the reference data: float64 results, and the error allowed for each."""
