"""The operator's artifact store: what comes into it, and what is deleted."""
