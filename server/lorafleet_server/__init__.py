"""The inference pod: `models/` and `engine/` compute, `text/` tokenises, `api/` speaks HTTP."""
