"""The passes that make the graph of one mode, layout or precision."""
