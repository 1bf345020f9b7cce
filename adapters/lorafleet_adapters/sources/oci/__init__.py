"""`oci://` sources: artifacts and images in a registry."""
