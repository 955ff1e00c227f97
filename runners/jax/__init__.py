"""Runs programs in JAX."""
