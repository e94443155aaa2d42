"""Training and evaluation. `run` holds what `train_net.py` and `accurate-rcnn` both call."""
