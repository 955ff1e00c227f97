"""The canonical operators in MXNet, by family."""
