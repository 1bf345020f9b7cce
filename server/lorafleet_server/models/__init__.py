"""Base models: finding and reading a checkpoint, and the one decoder that runs it."""
