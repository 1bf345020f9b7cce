"""The one endpoint that clients use: from a name, to a digest, to a pod that holds it."""
