"""The hooks of a trainer, its batches, and the loop that calls them."""
