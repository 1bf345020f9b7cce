"""Reads a saved adapter. Each field and tensor is used, known to be irrelevant, or refused."""
