"""What the subcommands share, and those that are too long for `cli.py`."""
