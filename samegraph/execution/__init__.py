"""Drives one backend's worker through its start, the parity gate and the timing."""
