"""Whole detectors on padded tensors."""
