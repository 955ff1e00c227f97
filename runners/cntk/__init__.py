"""Runs programs in CNTK."""
