"""Finds a base's files, and reads its weights."""
