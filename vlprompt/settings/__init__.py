"""The schema of settings, the order in which they are resolved, and the objects that they name."""
