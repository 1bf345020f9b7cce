"""A pod's HTTP routes."""
