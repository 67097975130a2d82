"""One run from its settings to its results, protocols, and grids of runs."""
