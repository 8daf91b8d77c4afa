"""The model as transformers runs it. These files are copied into exports."""
