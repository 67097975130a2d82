"""What the commands other than `run` do: fit, predict, export, locate, describe and templates."""
