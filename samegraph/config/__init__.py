"""The options of the commands, and the settings of a run that follow from them."""
