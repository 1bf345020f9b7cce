"""Which pods hold which versions, and the calls that make it so."""
