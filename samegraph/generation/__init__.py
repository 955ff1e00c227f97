"""What every backend shares in generating tokens with a key-value (KV) cache."""
