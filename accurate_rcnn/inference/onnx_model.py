"""An exported file, run in ONNX Runtime."""

import base64
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from detectron2.structures import Boxes, Instances
from onnx_ir.passes.common import RemoveUnusedNodesPass
from PIL import Image

from ..data.splits.history import KEY_SIZE, History
from ..errors import UserError
from ..modeling.adapters.masks import postprocess_instances
from ..structures.limits import MODEL_LIMITS, DetectionLimits
from .predictor import PendingResults, Predictor

# ONNX Runtime reports to its maker by default, and reads this variable when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

# The probabilities within each box, which a file computes even if it outputs pasted masks.
BOX_MASKS_NAME = "box_masks"


def create_session(graph: onnx.ModelProto, optimized_path: Path | None = None) -> Any:
    """Return an ONNX Runtime session on the CPU, with as many threads as torch has.

    Args:
        optimized_path: a file for `graph` after the optimisations that every runtime can read.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    if optimized_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(optimized_path)
    return onnxruntime.InferenceSession(
        graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


class OnnxModel:
    """Detects with an exported graph, in 8-bit images of any size.

    Args:
        paste_masks: return the graph's masks as they are. Otherwise pasting is left out.

    Attributes:
        size: the height and width of the graph's input, if they are fixed.
    """

    def __init__(self, graph: onnx.ModelProto, paste_masks: bool = False) -> None:
        self.metadata = {entry.key: entry.value for entry in graph.metadata_props}
        self.pixel_range = json.loads(self.metadata.get("pixel_range", "[]"))
        input_type = graph.graph.input[0].type.tensor_type
        self.dtype = onnx.helper.tensor_dtype_to_np_dtype(input_type.elem_type)
        height, width, _ = (dim.dim_value for dim in input_type.shape.dim)
        self.size = (height, width) if height else None
        self.has_masks = len(graph.graph.output) > 3
        self._session = create_session(graph if paste_masks else _remove_pasting(graph))

    def get_history(self) -> History:
        """Return the checkpoint's record of its data. A file of 0.4.0 has only `held_out`."""
        keys = np.frombuffer(base64.b64decode(self.metadata.get("trained_on", "")), np.uint8)
        classes = json.loads(self.metadata.get("class_selection", "[]"))
        return History(json.loads(self.metadata["held_out"]), keys.reshape(-1, KEY_SIZE), classes)

    def fit_image(self, pixels: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
        """Scale uint8 [H, W, 3] `pixels` into a fixed size, and pad the bottom or the right.

        Returns:
            The image, and the factors of its width and its height.
        """
        height, width = pixels.shape[:2]
        if self.size in (None, (height, width)):
            return pixels, (1.0, 1.0)
        assert self.size
        scale = min(self.size[0] / height, self.size[1] / width)
        new_width, new_height = (max(round(side * scale), 1) for side in (width, height))
        resized = Image.fromarray(pixels).resize((new_width, new_height), Image.Resampling.BILINEAR)
        padding = (0, self.size[0] - new_height), (0, self.size[1] - new_width), (0, 0)
        return np.pad(np.asarray(resized), padding), (new_width / width, new_height / height)

    def convert_to_input(self, pixels: np.ndarray) -> np.ndarray:
        """Map uint8 `pixels` back to the sensor's values, if the graph takes those."""
        if not self.pixel_range:
            return np.ascontiguousarray(pixels)
        low, high = self.pixel_range
        values = np.linspace(low, high, 256)
        if self.dtype == np.uint16:
            values = values.round().clip(0, 2**16 - 1)
        return values.astype(self.dtype)[pixels]

    def detect(self, pixels: np.ndarray, threshold: float = -1.0) -> Instances:
        """Return the `Instances` with a score above `threshold` in uint8 [H, W, 3] RGB `pixels`."""
        image, factors = self.fit_image(pixels)
        outputs = self._session.run(None, {"image": self.convert_to_input(image)})
        boxes, scores, classes, *masks = map(torch.from_numpy, outputs)
        size, boxes = pixels.shape[:2], Boxes(boxes / torch.tensor(factors * 2))
        instances = Instances(size, pred_boxes=boxes, scores=scores, pred_classes=classes)
        if masks and masks[0].dtype == torch.bool:  # pasted by the graph
            instances.pred_masks = masks[0]
            instances.pred_boxes.clip(size)
            return instances[(scores > threshold) & instances.pred_boxes.nonempty()]
        if masks:
            instances.pred_masks = masks[0][:, None]
        # This also drops the padding rows, whose boxes are empty.
        return postprocess_instances(instances, size, threshold)


def read_onnx_file(path: Path) -> onnx.ModelProto:
    """Return the graph that `export` wrote to `path`. Raises UserError for any other file."""
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # protobuf's own types
        raise UserError(f"Cannot load {path}: it is truncated, or not an ONNX file.") from error
    if "score_threshold" not in {entry.key for entry in graph.metadata_props}:
        raise UserError(
            f"{path} is from another program or from version 0.3.0. Export the model again."
        )
    return graph


def _remove_pasting(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Pasted masks take 1.2 GB for 100 objects in a photograph of 12 megapixels."""
    if graph.graph.output[-1].type.tensor_type.elem_type != onnx.TensorProto.BOOL:
        return graph
    model = ir.from_proto(graph)
    model.graph.outputs[-1] = ir.convenience.create_value_mapping(model.graph)[BOX_MASKS_NAME]
    return ir.to_proto(RemoveUnusedNodesPass()(model).model)


class OnnxPredictor(Predictor):
    """Runs an exported graph, whose own threshold and limits cannot be exceeded."""

    batch_size = 1

    def __init__(self, model: OnnxModel) -> None:
        self.model = model
        self.threshold = self.min_threshold = float(model.metadata["score_threshold"])

    def require_threshold(self, threshold: float) -> float:
        """Return `threshold`. Raises UserError if the graph drops scores above it."""
        if threshold < self.min_threshold:
            raise UserError(
                f"The threshold is {threshold:g}, but the file returns only scores above "
                f"{self.min_threshold:g}. Export it again with a lower --threshold."
            )
        return threshold

    def _is_asynchronous(self) -> bool:
        return False

    def submit(
        self, images: Sequence[np.ndarray], limits: DetectionLimits = MODEL_LIMITS
    ) -> PendingResults:
        threshold = self.require_threshold(float(limits.get_score_threshold(self.threshold)))
        return lambda: [self.model.detect(pixels, threshold) for pixels in images]
