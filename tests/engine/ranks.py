"""train_net.py's job, where each rank also saves its own weights and the objects that it saw."""

import sys

import torch
from detectron2.utils import comm

from accurate_rcnn import Trainer
from accurate_rcnn.config import load_config
from accurate_rcnn.engine import run
from accurate_rcnn.engine.launch import Cluster


class RecordingTrainer(Trainer):
    def train(self):
        counts = []
        self.model.register_forward_pre_hook(
            lambda _, args: counts.append(len(args[0][0]["instances"]))
        )
        super().train()
        state = {name: value.detach() for name, value in self.model.named_parameters()}
        torch.save(
            {"model": state, "counts": counts}, self.directory.path / f"rank{comm.get_rank()}.pt"
        )


if __name__ == "__main__":
    run.train(load_config(sys.argv[1], sys.argv[2:]), Cluster(), trainer_class=RecordingTrainer)
