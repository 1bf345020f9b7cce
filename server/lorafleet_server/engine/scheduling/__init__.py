"""Which requests run in each step. No tensors here."""
