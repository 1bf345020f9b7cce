"""The bodies of replies, whole or streamed."""
