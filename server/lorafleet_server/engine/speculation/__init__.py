"""Guesses a request's next tokens from its earlier ones, so that one step can verify several."""
