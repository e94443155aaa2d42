"""Export to one ONNX file, which is run against the model before it is written."""

import base64
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..data.images.decoding import read_record_image
from ..data.records import Split
from ..errors import UserError
from ..evaluation.agreement import ApComparison, compare_ap, sample_records
from ..inference.detector import Detector
from ..inference.onnx_model import OnnxModel
from ..modeling import PaddedDetector
from ..runtime.capabilities import can_run_padded
from ..utils.files import atomic_write
from .graph import Size, build_graph, set_threshold
from .quantization import quantize_graph
from .verification import verify_graph

_RANGE_IMAGE_COUNT, _MAX_COMPARED_IMAGES = 32, 200
_EVALUATION_THRESHOLD = 0.05


class ExportSummary(NamedTuple):
    compared_count: int  # of the fp32 graph's detections, with the model's
    int8_comparison: ApComparison | None  # with the fp32 graph


def export_onnx(
    detector: Detector,
    path: Path,
    images: Sequence[np.ndarray] = (),
    paste_masks: bool = True,
    size: Size | None = None,
    int8_split: Split | None = None,
) -> ExportSummary:
    """Export `detector` to `path`, unless ONNX Runtime fails to reproduce its detections.

    Args:
        detector: in fp32 on the CPU.
        images: uint8 [H, W, 3] RGB images to compare on, in addition to two generated textures.
        paste_masks: output masks of the image's size. Otherwise, probabilities within each box.
        size: the input's height and width, for a graph with fixed shapes.
        int8_split: labelled images on which to quantize the graph and to measure its loss of AP.

    Raises:
        UserError: the architecture is unsupported, the detections differ, or `path` holds another
            program's file.
    """
    _require_replaceable(path)
    model, threshold = detector.model, detector.predictor.threshold
    if not isinstance(model, PaddedDetector) or not can_run_padded(model):
        raise UserError(
            "Only this project's Faster, Mask and Cascade R-CNN, RetinaNet and FCOS can be "
            "exported, without keypoints or hooks. A component that overrides an inference step "
            "must declare `supports_padding()`."
        )
    try:
        graph = build_graph(model, detector.cfg, paste_masks, size)
        onnx.helper.set_model_props(graph, properties := _build_metadata(detector, graph))
        compared_count, comparison = verify_graph(detector, graph, images, threshold), None
    except UserError:
        raise
    except Exception as error:  # a backbone's own code, in torch's exporter or in ONNX Runtime
        reason = "".join(str(error).strip().splitlines()[:1])
        advice = "" if size else " A backbone whose code depends on the image's size needs --size."
        raise UserError(f"The export failed: {type(error).__name__}: {reason}{advice}") from error
    if int8_split:
        split = int8_split.with_classes(detector.class_names)
        graph, comparison = quantize_and_compare(graph, split)
        set_threshold(graph, threshold)
        onnx.helper.set_model_props(graph, properties | {"int8_loss": f"{comparison.loss:.2f}"})
    with atomic_write(path, "wb") as file:
        file.write(graph.SerializeToString())
    return ExportSummary(compared_count, comparison)


def _require_replaceable(path: Path) -> None:
    """Raise a UserError unless `path` is absent, empty, or has the metadata of an earlier export.

    The output is one file in any directory, so it identifies itself and needs no manifest.
    """
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(OSError, DecodeError):
        metadata = onnx.load(path, "protobuf", load_external_data=False).metadata_props
        if {entry.key for entry in metadata} >= {"class_names", "recommended_threshold"}:
            return
    raise UserError(
        f"{path} was not written by `export`, and would be overwritten. Move it, or choose another "
        "--output."
    )


def quantize_and_compare(
    graph: onnx.ModelProto, split: Split
) -> tuple[onnx.ModelProto, ApComparison]:
    """Return `graph` in int8, calibrated on some of `split`, and both graphs' AP on `split`."""
    set_threshold(graph, _EVALUATION_THRESHOLD)
    exact, records = OnnxModel(graph), sample_records(split.records, _MAX_COMPARED_IMAGES)
    images = (read_record_image(x, exact.pixel_range) for x in records[:_RANGE_IMAGE_COUNT])
    quantized = quantize_graph(graph, images)
    detect_functions = exact.detect, OnnxModel(quantized).detect
    return quantized, compare_ap(
        *detect_functions, replace(split, records=records), exact.pixel_range
    )


def _build_metadata(detector: Detector, graph: onnx.ModelProto) -> dict[str, str]:
    image_type, cfg = graph.graph.input[0].type.tensor_type, detector.cfg
    dtype = onnx.helper.tensor_dtype_to_np_dtype(image_type.elem_type)
    shape = ", ".join(str(dim.dim_param or dim.dim_value) for dim in image_type.shape.dim)
    properties = {
        "class_names": json.dumps(detector.class_names, ensure_ascii=False),
        "recommended_threshold": str(detector.recommended_threshold),
        "score_threshold": str(detector.predictor.threshold),
        "max_detections": str(cfg.TEST.DETECTIONS_PER_IMAGE),
        "held_out": json.dumps(list(detector.history.held_out)),
        "trained_on": base64.b64encode(detector.history.trained_on.tobytes()).decode(),
        "class_selection": json.dumps(list(detector.history.classes), ensure_ascii=False),
        "input": f"image: {dtype} [{shape}], RGB",
    }
    if cfg.INPUT.PIXEL_RANGE:
        properties["pixel_range"] = json.dumps(cfg.INPUT.PIXEL_RANGE)
    if cfg.INPUT.TILE_SIZE:
        properties["tile_size"] = str(cfg.INPUT.TILE_SIZE)
    return properties
