"""The internal API under /admin: its messages, its token, its routes and its client."""
