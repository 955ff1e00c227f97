"""What the frameworks share for `export --to`, which writes a model in one of their own formats."""
