"""A Kubernetes operator and an inference server for fleets of LoRA adapters."""
