"""What the parent process, the loader and the backends share for training on real data."""
