"""int8 calibration after training: the activation ranges, and the AP that int8 loses."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..checkpoint import Checkpoint, amend_checkpoint, read_checkpoint
from ..data.catalog import Splits
from ..data.images.decoding import read_record_image
from ..data.mapper import Mapper
from ..data.records import Record, Split, get_training_annotations
from ..evaluation.agreement import compare_ap, sample_records
from ..inference.detector import MAX_INT8_LOSS, Detector
from ..inference.predictor import Predictor
from ..runtime.deployment import can_quantize_resnet, deploy_model, measure_ranges
from ..utils.log import logger
from .run_directory import RunDirectory

RANGE_IMAGE_COUNT = 32
_MIN_COMPARED_IMAGES, _MAX_COMPARED_IMAGES = 100, 500
COMPARISON_SECONDS = 30
# Calibration uses at most a tenth as many images as training processed, but at least this many.
_MIN_IMAGE_COUNT = 8


def calibrate_run(cfg: CfgNode, splits: Splits, directory: RunDirectory) -> None:
    """Calibrate the final and the best model, on the device that trained them."""
    if cfg.MODEL.PRECISION == "fp32" or cfg.MODEL.META_ARCHITECTURE != "AccurateRCNN":
        return
    classes = cfg.MODEL.ROI_HEADS.CLASS_NAMES
    train, *tests = (split.with_classes(classes) for split in (splits.train[0], *splits.test[:1]))
    # Validation images come first, and training images follow if there are too few.
    records = [
        record
        for split in (*tests, train)
        for record in sample_records(split.records, _MAX_COMPARED_IMAGES)
        if get_training_annotations(record)
    ]
    image_count = max(sum(len(split.records) for split in tests), _MIN_COMPARED_IMAGES)
    max_image_count = max(cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH // 10, _MIN_IMAGE_COUNT)
    labelled = replace(
        [*tests, train][0],
        records=records[: min(image_count, _MAX_COMPARED_IMAGES, max_image_count)],
    )
    range_records = sample_records(train.records, min(RANGE_IMAGE_COUNT, max_image_count))
    is_best_final = directory.best.exists() and _have_equal_weights(directory.best, directory.final)
    paths = [directory.final, *[directory.best] * (directory.best.exists() and not is_best_final)]
    for path in paths:
        fields = calibrate(cfg, path, range_records, labelled, COMPARISON_SECONDS / len(paths))
    if is_best_final:
        amend_checkpoint(directory.best, **fields)
    if (loss := fields.get("int8_loss")) is not None:
        decision = "uses int8" if loss <= MAX_INT8_LOSS else "does not use int8"
        logger.info(
            f"int8 changes AP by {-loss:+.2f}, so prediction on a CPU {decision} by default."
        )


def _have_equal_weights(first_path: Path, second_path: Path) -> bool:
    first, second = (read_checkpoint(path).weights for path in (first_path, second_path))
    return all(first[name].equal(second[name]) for name in second)


def calibrate(
    cfg: CfgNode, path: Path, records: list[Record], labelled: Split, timeout: float
) -> dict[str, Any]:
    """Add `int8_ranges` and `int8_loss` to the checkpoint at `path`, and return them.

    Args:
        records: the images on which the ranges are measured.
        labelled: the images on which int8 is compared with fp32.
        timeout: the seconds after which the comparison takes no further image.
    """
    detector, pixel_range = _build_exact_detector(cfg, read_checkpoint(path)), cfg.INPUT.PIXEL_RANGE
    fields: dict[str, Any] = {}
    if can_quantize_resnet(detector.model):
        mapper = Mapper(cfg, is_train=False)
        images = (mapper.prepare(read_record_image(x, pixel_range))[0] for x in records)
        fields["int8_ranges"] = measure_ranges(detector.model, images)
    if labelled.records:
        model = copy.deepcopy(detector.model)
        if model.device.type == "cpu":
            model.precision = "int8"  # the other layers then run as they will in prediction
        deploy_model(model, True, fields.get("int8_ranges"), is_for_calibration=True)
        exact, quantized = detector.predictor.submit, Predictor(model, detector.cfg).submit
        fields["int8_loss"] = compare_ap(
            lambda image: exact([image])()[0],
            lambda image: quantized([image])()[0],
            labelled,
            pixel_range,
            timeout,
        ).loss
    amend_checkpoint(path, **fields)
    return fields


def _build_exact_detector(cfg: CfgNode, checkpoint: Checkpoint) -> Detector:
    cfg = cfg.clone()
    cfg.defrost()
    # Compiling Triton's fp32 kernels would take longer than it saves on a few dozen images.
    cfg.MODEL.BACKEND = "cpu" if cfg.MODEL.DEVICE == "cpu" else "torch"
    cfg.MODEL.PRECISION = "fp32"
    return Detector(cfg, checkpoint)
