"""Continuous batching over many adapters. Token ids in, token ids out."""
