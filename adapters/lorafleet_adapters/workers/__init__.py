"""Processes and threads for work that may take any time or memory."""
