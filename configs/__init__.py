"""Dataset settings and training recipes."""
