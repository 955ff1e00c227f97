"""The networks and modules that the tests run."""
