"""Worker processes, and the protocol by which the parent calls them."""
