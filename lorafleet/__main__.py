"""`python -m lorafleet`."""

from lorafleet.cli import app

app(prog_name="lorafleet")
