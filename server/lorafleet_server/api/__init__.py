"""A pod's HTTP side: from a request's body to its reply, and the adapters that it offers."""
