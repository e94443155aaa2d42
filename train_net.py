#!/usr/bin/env python
"""Train or evaluate Accurate R-CNN, with Detectron2's usual flags and overrides.

Also runs under torchrun. To change how a part is built, subclass `Trainer` and pass it on.
"""

from argparse import Namespace

from detectron2.engine import default_argument_parser

from accurate_rcnn.cli.options import add_imports
from accurate_rcnn.config import load_config
from accurate_rcnn.engine import run
from accurate_rcnn.engine.launch import Cluster
from accurate_rcnn.engine.trainer import Trainer
from accurate_rcnn.errors import UserError, exit_on_user_error
from accurate_rcnn.plugins import import_plugins


def main(args: Namespace) -> None:
    if not args.config_file:
        raise UserError("Name a config with --config-file, such as one in configs/.")
    import_plugins(args.imports)
    cfg = load_config(args.config_file, args.opts)
    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
    job = run.evaluate if args.eval_only else run.train
    job(cfg, cluster, args.resume, trainer_class=Trainer)


if __name__ == "__main__":
    parser = default_argument_parser()
    add_imports(parser)
    parser.set_defaults(dist_url="auto")
    with exit_on_user_error():
        main(parser.parse_args())
