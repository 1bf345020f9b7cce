"""`hf://` sources: repositories on the Hugging Face Hub."""
