"""What a run found, and how that is stored."""
