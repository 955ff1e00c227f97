"""What runs inside a retired framework's Python: 3.6 or newer, with NumPy and nothing of ours."""
