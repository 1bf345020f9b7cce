"""Takes a chat's reply apart as it is written."""
