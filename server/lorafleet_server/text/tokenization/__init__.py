"""Between text and tokens, for a base or an adapter."""
