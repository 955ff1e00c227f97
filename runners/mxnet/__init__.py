"""Runs programs in MXNet."""
