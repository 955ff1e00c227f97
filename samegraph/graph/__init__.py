"""The canonical graph that every converter starts from, and the passes they share."""
