"""The adapters that a pod holds on disk and offers."""
