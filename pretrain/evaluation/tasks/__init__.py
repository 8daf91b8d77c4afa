"""What a model is tested on, and how each task is scored."""
