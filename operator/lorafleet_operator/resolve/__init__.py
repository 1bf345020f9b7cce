"""From an object's spec to the versions that it asks for."""
