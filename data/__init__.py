"""The batches that networks are fed."""
