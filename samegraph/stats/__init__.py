"""From timed rounds to medians, ratios and their confidence intervals."""
