"""Structured output: grammars, and the token masks that they give."""
