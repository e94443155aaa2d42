from .classes import build_class_layer, get_class_names
from .files import Checkpoint, amend_checkpoint, read_checkpoint, write_checkpoint
from .settings import build_weights_layers, get_switches
from .weights import load_weights

__all__ = [
    "Checkpoint",
    "amend_checkpoint",
    "build_class_layer",
    "build_weights_layers",
    "get_class_names",
    "get_switches",
    "load_weights",
    "read_checkpoint",
    "write_checkpoint",
]
