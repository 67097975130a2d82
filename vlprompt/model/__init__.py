"""CLIP's towers with prompts, and the base class of methods.

Shapes throughout: B images, C classes, G groups of prompts, n prompts, N token rows, L tokens a sentence,
W a tower's width, E the width of features.
"""
