"""Where adapters come from. Each source ends as a local folder, pinned to one revision."""
