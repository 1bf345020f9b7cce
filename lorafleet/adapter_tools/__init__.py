"""`lorafleet check` and `lorafleet merge`, which work on adapters without a server."""
