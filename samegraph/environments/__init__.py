"""The Python environments that frameworks run in, and their installation."""
