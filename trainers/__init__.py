"""One registered method a file."""
