"""Results as a table, as files, and the description of the machine that goes with them."""
