"""The operator's own dealings with the Kubernetes API server."""
