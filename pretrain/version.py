"""The project's version. The wheel takes it from here too."""

__version__ = "0.2.0"
