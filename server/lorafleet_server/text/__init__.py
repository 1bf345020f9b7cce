"""Turns prompts into tokens and tokens into replies, outside the engine's process."""
