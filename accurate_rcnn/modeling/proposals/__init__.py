"""Anchors and the region proposal network."""
