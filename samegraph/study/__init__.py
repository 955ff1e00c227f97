"""Plans a study from the options, runs its cells, and saves the results."""
