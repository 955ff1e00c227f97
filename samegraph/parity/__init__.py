"""The parity gate: shows that a backend computes the canonical graph, or says where not."""
