"""An artifact bound to a model, and the memory in which bound adapters lie."""
