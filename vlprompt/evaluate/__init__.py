"""Classifiers, and their scores on sets of images. Nothing here knows how a model was trained."""
