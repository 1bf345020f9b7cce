"""`lorafleet status`: finds a router, asks it for the overview, and prints that."""
