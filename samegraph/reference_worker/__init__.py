"""The PyTorch worker that exports models and computes the reference results.

These are the float64 results that the parity gate compares each backend with.
"""
