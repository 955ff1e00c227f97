"""One converter per framework, from the canonical graph to a native, trainable program."""
