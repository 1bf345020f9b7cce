"""Linear attention by the gated delta rule, as in Qwen3.5, for each backend."""
