"""Turn a Hugging Face model into a checkpoint."""
