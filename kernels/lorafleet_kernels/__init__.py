"""Tensors in, tensors out: each operation as a reference, a tuned CPU and a Triton version."""
