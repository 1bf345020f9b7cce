"""From a saved adapter and a base's description to an artifact's contents, or a refusal."""
