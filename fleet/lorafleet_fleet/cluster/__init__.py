"""The objects and pods that the operator and the routers watch, in Kubernetes or in a folder."""
