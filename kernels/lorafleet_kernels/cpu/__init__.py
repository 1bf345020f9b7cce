"""The tuned CPU path: `src/` built once per instruction set, and its binding to tensors."""
