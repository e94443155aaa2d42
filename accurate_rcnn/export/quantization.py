"""Static int8 quantization of an exported graph, as pairs of Quantize- and DequantizeLinear."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from ..inference.onnx_model import OnnxModel  # isort: skip  (it must import onnxruntime first)

from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from ..ops.quantization import compute_weight_scales

# Rounding these layers' results would move scores and boxes directly, and they cost little.
_PREDICTOR_NAMES = "cls_score", "bbox_pred"


def quantize_graph(graph: onnx.ModelProto, images: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Return a copy of `graph` whose large convolutions and linear layers run in int8.

    Args:
        images: uint8 [H, W, 3] RGB images, on which the activations' ranges are measured.
    """
    model, runner = ir.from_proto(graph), OnnxModel(graph)
    layers: list[Any] = list(filter(_is_large_layer, model.graph))
    sums = [x for x in model.graph if x.op_type == "Add" and _has_producer(x, layers, "Conv")]
    relus = [x for x in model.graph if x.op_type == "Relu" and _has_producer(x, layers + sums)]
    pools = [x for x in model.graph if x.op_type == "MaxPool" and _has_producer(x, relus)]
    inputs = (runner.convert_to_input(runner.fit_image(image)[0]) for image in images)
    # The library names its copies of a shared bias by appending digits, which could collide.
    for bias in {value for layer in layers for value in layer.inputs[2:]}:
        bias.name += "_bias"
    # Its constants are folded already. Without this mark, the library asks for that.
    model.metadata_props["onnx.quant.pre_process"] = "onnxruntime.quant"
    # The library warns of the infinite ranges of tensors that it leaves in fp32.
    with tempfile.TemporaryDirectory() as directory, np.errstate(invalid="ignore"):
        ir.save(model, path := Path(directory, "model.onnx"))
        quantize_static(
            path,
            path,
            _ImageReader(inputs),
            per_channel=True,
            activation_type=QuantType.QUInt8,
            op_types_to_quantize=["Conv", "Gemm", "MatMul", "Add", "Relu", "MaxPool"],
            nodes_to_quantize=[node.name for node in layers + sums + relus + pools],
            extra_options={
                "TensorQuantOverrides": {x.inputs[1].name: _describe_scales(x) for x in layers},
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
            },
        )
        return onnx.load(path)


def _is_large_layer(node: Any) -> bool:
    if node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    weight = node.inputs[1]
    if not weight.is_initializer() or any(name in weight.name for name in _PREDICTOR_NAMES):
        return False
    shape = weight.const_value.shape
    if node.op_type != "Conv":  # the RPN's predictors and FRM's resizing are narrower
        return len(shape) == 2 and min(shape) >= 64
    # Offsets have an odd multiple of 8 channels or fewer, and a depthwise layer has one input.
    return shape[0] % 16 == 0 and shape[1] > 1


def _has_producer(node: Any, producers: list[Any], op_type: str | None = None) -> bool:
    return any(
        value.producer() in producers and op_type in (None, value.producer().op_type)
        for value in node.inputs
    )


def _describe_scales(node: Any) -> list[dict[str, Any]]:
    """Return `quantize_static`'s override of the weight's scales, one for each output channel."""
    axis = int(node.op_type != "Conv" and not node.attributes.get_int("transB", 0))
    weight = torch.tensor(node.inputs[1].const_value.numpy()).movedim(axis, 0)
    return [
        {"axis": axis, "scale": np.array(scale), "zero_point": np.array(0, np.int8)}
        for scale in compute_weight_scales(weight).numpy()
    ]


class _ImageReader(CalibrationDataReader):
    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._inputs = ({"image": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)
