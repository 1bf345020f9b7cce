"""Parses a chat's reply as it is generated."""
