"""Matches a data set with a model, and feeds its batches to the backends."""
