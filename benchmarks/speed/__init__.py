"""Accurate R-CNN beside stock Detectron2, with the same backbone, weights and image sizes."""
