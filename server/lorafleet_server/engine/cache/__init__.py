"""The KV cache: how large it is, and who holds which part of it."""
