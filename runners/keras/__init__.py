"""Runs programs in Keras."""
