"""Augmentations and tiles."""
