"""Tokenizers: loading one, encoding with it, and applying its chat template."""
