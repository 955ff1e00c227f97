"""How each workload runs one cell: a model in one mode, on all the chosen backends."""
