"""The cache folder, atomic writes, and the reading of text and JSON files."""
