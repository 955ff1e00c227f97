"""The accuracy of samegraph's times, and the cost of its commands."""
