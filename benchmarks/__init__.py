"""Benchmarks, and the plain forward that they and the tests compare with. Not part of the package."""
