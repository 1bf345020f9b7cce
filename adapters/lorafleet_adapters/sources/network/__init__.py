"""HTTP for sources, and the guard on which addresses it may reach."""
