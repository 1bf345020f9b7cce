"""What a config means for our own decoder, as data."""
