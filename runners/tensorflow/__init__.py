"""Runs programs in TensorFlow."""
