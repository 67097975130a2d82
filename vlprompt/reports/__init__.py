"""Tables and figures from finished runs. Nothing here imports torch."""
