"""Any causal language model of the installed transformers, run by its own class."""
