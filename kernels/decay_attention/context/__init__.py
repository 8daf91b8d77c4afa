"""Context parallelism: the ways to split a sequence over ranks."""
