"""Reading, writing and loading of checkpoints. These imports are the package's interface."""

# ruff: noqa: F401
from .classes import build_class_layer, get_class_names
from .files import Checkpoint, amend_checkpoint, read_checkpoint, write_checkpoint
from .settings import build_weights_layers, get_switches
from .weights import load_weights
