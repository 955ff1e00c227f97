"""Runs programs in Deeplearning4j."""
