"""Decoding, pixel ranges and the comparison of images."""
