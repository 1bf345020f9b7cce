"""What the processes agree on: the resource, the admin API, and one way to watch a cluster."""
