"""Labelled images, from files to batches. Only `catalog`, `mapper` and `loader` import torch."""
