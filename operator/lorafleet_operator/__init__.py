"""The operator: makes pods hold what `LoraAdapter` objects ask for, and reports it in status."""
