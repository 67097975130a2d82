"""Datasets and images. Only `transforms` and `loader` import torch."""
