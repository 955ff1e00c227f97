"""Whether the parity gate catches faults and passes correct backends."""
