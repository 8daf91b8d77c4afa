"""Find a corpus's files: in folders, behind URLs, and among named splits."""
