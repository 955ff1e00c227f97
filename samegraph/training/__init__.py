"""What the host, the loader and the backends share while a network learns from real data."""
