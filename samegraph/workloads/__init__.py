"""The commands that run backends: what each does, its options and its tables."""
