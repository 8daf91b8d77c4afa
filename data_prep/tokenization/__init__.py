"""Tokenizers: loading one, training one, and applying its chat template."""
