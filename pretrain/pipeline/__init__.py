"""A config's stages from raw text to a report, sweeps of configs, and running them here."""
