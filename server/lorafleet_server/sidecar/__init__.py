"""`lorafleet sidecar`: makes a stock vLLM a pod like any other."""
