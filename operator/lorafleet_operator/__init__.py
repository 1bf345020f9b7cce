"""Makes pods hold what `LoraAdapter` objects ask for, and says truly how far it has got."""
