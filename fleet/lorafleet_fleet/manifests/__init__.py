"""`LoraAdapter` manifests in YAML files."""
