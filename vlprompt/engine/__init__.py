"""One run: train a method, score it, and keep its folder."""
