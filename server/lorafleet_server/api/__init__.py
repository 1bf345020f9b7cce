"""The pod's HTTP routes, and the adapters that they offer."""
