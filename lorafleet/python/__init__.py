"""The Python API. Only what `lorafleet` itself exports is public."""
