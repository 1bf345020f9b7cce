"""Between text and token ids, off the engine's loop."""
