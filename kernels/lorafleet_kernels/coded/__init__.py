"""Weights that are held as codes of 4 or 8 bits, with a scale for each group of inputs."""
