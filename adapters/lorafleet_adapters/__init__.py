"""From a URI to an artifact: sources, reading what PEFT saves, validation and refusals."""
