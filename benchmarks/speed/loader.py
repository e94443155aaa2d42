"""The training loader alone: decoding, augmentation, mask crops and collating, on one core."""

import time
from argparse import Namespace
from functools import partial
from itertools import islice

import torch

from accurate_rcnn import Trainer, collate_examples

from .variants import build_config, print_table

_BATCH_SIZE = 8


def measure(args: Namespace) -> None:
    rows, thread_count = [], torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    for has_masks in (False, True):
        settings = "SOLVER.IMS_PER_BATCH", _BATCH_SIZE, "DATALOADER.NUM_WORKERS", 0
        cfg = build_config(args, "ours", "MODEL.MASK_ON", has_masks, *settings)
        collate = partial(collate_examples, min_gt_capacity=1)
        batches = Trainer.build_train_loader(cfg).load_collated(0, collate)
        next(batches)
        start = time.perf_counter()
        image_count = sum(len(batch.file_names) for batch in islice(batches, args.images // 2))
        rows.append(
            ["Mask" if has_masks else "Faster", image_count / (time.perf_counter() - start)]
        )
    torch.set_num_threads(thread_count)
    print_table(rows, ["loader", "images a second on one core"], ".0f")
