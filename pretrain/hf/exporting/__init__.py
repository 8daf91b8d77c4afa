"""Write a checkpoint as a Hugging Face folder, and check it."""
