"""Prepares a run's model: exports or reads it, and builds its canonical graph."""
