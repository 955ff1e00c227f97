"""Frameworks whose Python is too old for samegraph run as guests: children of a worker."""
