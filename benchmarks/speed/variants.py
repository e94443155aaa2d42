"""The models that are timed."""

import platform
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from tabulate import tabulate

from accurate_rcnn.checkpoint import load_weights, read_checkpoint, write_checkpoint
from accurate_rcnn.config import load_config
from accurate_rcnn.data.catalog import load_split
from accurate_rcnn.data.images.decoding import read_image
from accurate_rcnn.data.mapper import Mapper
from accurate_rcnn.runtime.deployment import measure_ranges
from accurate_rcnn.runtime.precision import configure_allocator, resolve_dtype

NO_EIOU = [
    item for use in ("MATCH", "NMS", "ROI_MATCH") for item in (f"MODEL.EIOU.{use}_ON", False)
]
NO_DEFORM = ["MODEL.FPN.DEFORM_ON", False]
NO_FRM = ["MODEL.FRM.ENABLED", False]
NO_PARTS = NO_EIOU + NO_DEFORM + NO_FRM
STOCK_PARTS = NO_PARTS + ["MODEL.ROI_BOX_HEAD.QUALITY_ON", False]
VARIANTS: dict[str, list[Any]] = {
    "stock, default": STOCK_PARTS,
    "stock, tuned": STOCK_PARTS,
    "ours": [],
    "ours, no int8": [],
    "ours, fp32": ["MODEL.PRECISION", "fp32"],
    "ONNX, fp32": [],
    "ONNX, int8": [],
    "ours, no EIoU": NO_EIOU,
    "ours, no deformable FPN": NO_DEFORM,
    "ours, no FRM": NO_FRM,
    "ours, no parts": NO_PARTS,
}


def build_config(args: Namespace, variant: str, *overrides: Any) -> CfgNode:
    """Return `variant`'s config, whose weights are the file that `write_model` writes."""
    settings = {
        "DATASETS.TRAIN": args.data,
        "DATASETS.TEST": (),
        "OUTPUT_DIR": args.directory,
        "SEED": 0,
        "SOLVER.BASE_LR": 1e-5,
    }
    words = [word for pair in settings.items() for word in pair]
    cfg = load_config(args.config, [*words, *overrides, *args.overrides, *VARIANTS[variant]])
    class_names = load_split(cfg.DATASETS.TRAIN[0]).classes
    cfg.MODEL.ROI_HEADS.CLASS_NAMES, cfg.MODEL.ROI_HEADS.NUM_CLASSES = class_names, len(class_names)
    cfg.MODEL.WEIGHTS = str(Path(args.directory, "model.pth"))
    if variant.startswith("stock"):
        cfg.MODEL.META_ARCHITECTURE = "GeneralizedRCNN"
        cfg.MODEL.BACKBONE.NAME = "build_resnet_fpn_backbone"
        cfg.MODEL.PROPOSAL_GENERATOR.NAME = "RPN"
        cfg.MODEL.ROI_HEADS.NAME = "StandardROIHeads"
    return cfg


@torch.no_grad()
def write_model(args: Namespace, variant: str, *overrides: Any) -> None:
    """Untrained heads that behave like trained ones: 100 detections, and offsets that are not 0."""
    cfg = build_config(args, variant, *overrides)
    torch.manual_seed(0)
    model = build_model(cfg).eval()
    if not args.random_weights:
        load_weights(
            model, read_checkpoint(load_config(args.config).MODEL.WEIGHTS), warm_start=True
        )
    for name, value in model.state_dict().items():
        if "offset" in name:
            value.normal_(0, 0.005)
        elif name.endswith("conv3.norm.weight") and args.random_weights:
            value.fill_(0.1)
    model.roi_heads.box_predictor.cls_score.bias[0] = 4
    extras = {}
    if cfg.MODEL.DEVICE == "cpu" and variant.startswith("ours") and "no int8" not in variant:
        pixels = read_image(load_split(args.data).records[0]["file_name"])
        # As after a run in which int8 passed its check.
        ranges = measure_ranges(model, [Mapper(cfg, False).prepare(pixels)[0]])
        extras = {"int8_ranges": ranges, "int8_loss": 0.0}
    write_checkpoint(Path(cfg.MODEL.WEIGHTS), model, cfg, **extras)


def tune_stock(model: Any, is_tuned: bool = True) -> torch.autocast:
    """Switch on what an expert would for a stock model, and return the autocast to run it in."""
    dtype = resolve_dtype("auto", model.device)
    if is_tuned:
        configure_allocator()
        model.to(memory_format=torch.channels_last)
    return torch.autocast(model.device.type, dtype, enabled=is_tuned and dtype != torch.float32)


def run_stock_step(model: Any, autocast: Any, optimizer: Any, batch: Any) -> None:
    """Without the logging of Detectron2's own trainer, which would read the losses back."""
    with autocast:
        loss = torch.stack([loss.float() for loss in model(batch).values()]).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def describe_hardware(device: str) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        *([torch.cuda.get_device_name()] if device.startswith("cuda") else []),
        (names or [platform.machine()])[0],
        f"{torch.get_num_threads()} threads",
        str(resolve_dtype("auto", torch.device(device))).removeprefix("torch."),
        f"torch {torch.__version__}",
    ]
    return ", ".join(parts)


def print_table(rows: list[list[Any]], titles: list[str], floatfmt: Any = ".2f") -> None:
    print("\n" + tabulate(rows, titles, "github", floatfmt=floatfmt), flush=True)
