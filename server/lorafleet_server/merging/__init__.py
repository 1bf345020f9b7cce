"""`lorafleet merge`: writes a base with an adapter merged into its weights."""
