"""What a backend must implement, and the registry of backends."""
