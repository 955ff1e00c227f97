"""Language models as decoders with a KV cache: their modules, and their export."""
