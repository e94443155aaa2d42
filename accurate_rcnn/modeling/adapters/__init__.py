"""Detectron2's interface on lists of `Instances`, implemented on the padded methods."""
