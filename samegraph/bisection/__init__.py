"""`bisect`: finds the release of a framework that made a model wrong or slow."""
