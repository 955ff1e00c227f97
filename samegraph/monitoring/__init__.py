"""Readings of the hardware during a run: GPU state, power and CPU steal."""
