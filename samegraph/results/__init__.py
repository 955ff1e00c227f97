"""The records that hold a run's results, and their JSON files."""
