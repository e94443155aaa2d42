"""From a model to an ONNX graph of standard operators."""

import copy
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import torch
from detectron2.config import CfgNode

from ..backends.onnx import FUNCTION_DOMAIN, FUNCTIONS
from ..inference.onnx_model import BOX_MASKS_NAME, create_session
from ..layers.deform_conv import UpsampleDeformConv, build_tap_weight
from ..runtime.deployment import fold_norms
from .detector import RESIZE_FUNCTION, WholeDetector

OPSET = 18
_THRESHOLD_NAME = "score_threshold"
_OUTPUT_NAMES = "boxes", "scores", "classes"

Size = tuple[int, int]


def build_graph(model: Any, cfg: CfgNode, paste_masks: bool, size: Size | None) -> onnx.ModelProto:
    """Export `model` with its pre- and postprocessing. `set_threshold` completes the graph.

    Args:
        model: a `PaddedDetector` in fp32 on the CPU, which is not changed.
        paste_masks, size: see `WholeDetector`.
    """
    names = list(_OUTPUT_NAMES)
    if cfg.MODEL.MASK_ON:
        names += [BOX_MASKS_NAME, "masks"] if paste_masks else ["masks"]
    model = copy.deepcopy(model)
    fold_norms(model)
    for module in model.modules():
        if isinstance(module, UpsampleDeformConv) and not size:
            module.kernel = partial(_multiply_channels, build_tap_weight(module.weight).flatten(1))
    dtype = _get_input_dtype(cfg, size)
    exported = _export_module(WholeDetector(model, cfg, paste_masks, size), dtype, size, names)
    _connect_cells(exported.graph)
    _replace_unportable_nodes(exported.graph)
    graph = _fold_constants(_inline_functions(exported))
    if BOX_MASKS_NAME in names:
        del graph.graph.output[names.index(BOX_MASKS_NAME)]
    return graph


def set_threshold(graph: onnx.ModelProto, threshold: float) -> None:
    """Set the score above which `graph` returns a detection, in place."""
    for entries in (graph.graph.input, graph.graph.initializer):
        for entry in [x for x in entries if x.name == _THRESHOLD_NAME]:
            entries.remove(entry)
    value = np.array(threshold, np.float32)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(value, _THRESHOLD_NAME))


def _multiply_channels(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """A 1x1 convolution as a matrix product, whose result has the layout of a sampler's table."""
    return (x.permute(0, 2, 3, 1) @ weight.T).permute(0, 3, 1, 2)


def _get_input_dtype(cfg: CfgNode, size: Size | None) -> torch.dtype:
    if not (pixel_range := cfg.INPUT.PIXEL_RANGE):
        return torch.uint8
    low, high = pixel_range
    # A range has a margin, which may exceed the limits of uint16. TensorRT has no uint16.
    is_16_bit = high - low >= 16 and low > -0.09 * (high - low) and high < 1.1 * 2**16
    return torch.uint16 if is_16_bit and not (size or cfg.INPUT.FLOAT_PIXELS) else torch.float32


def _export_module(
    detector: WholeDetector, dtype: torch.dtype, size: Size | None, output_names: list[str]
) -> ir.Model:
    image = torch.zeros(*size or (241, 317), 3, dtype=dtype)
    cells = torch.zeros(288 // detector.cell_size, 352 // detector.cell_size)
    free_sides = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.export.export(
            detector.eval(),
            (image, torch.tensor(0.5), cells),
            dynamic_shapes=None if size else (free_sides, None, free_sides),
        )
        exported = torch.onnx.export(
            program,
            output_names=["cell_counts", *output_names],
            opset_version=OPSET,
            optimize=False,  # `_fold_constants` takes a twentieth of the time
            verbose=False,
        )
    assert exported is not None
    graph = exported.model.graph
    # Drop the source paths, and the symbols of shapes, which ONNX Runtime trusts unchecked.
    for node in graph:
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            is_static = value.shape is not None and value.shape.is_static()
            if not (is_static or value.is_graph_output()):
                value.shape = None
    graph.metadata_props.clear()
    if not size:
        graph.inputs[0].shape = ir.Shape(["height", "width", 3])
        for value in graph.outputs[1:]:
            assert value.shape is not None
            sides = ["height", "width"] if value.dtype == ir.DataType.BOOL else value.shape[1:]
            value.shape = ir.Shape(["detections", *sides])
    return exported.model


def _connect_cells(graph: ir.Graph) -> None:
    """Replace `WholeDetector`'s input `cells` by a tensor of the shape that it computes."""
    cells, node = graph.inputs.pop(), ir.node("ConstantOfShape", [graph.outputs.pop(0)])
    graph.append(node)
    cells.replace_all_uses_with(node.outputs[0])
    graph.sort()


def _replace_unportable_nodes(graph: ir.Graph) -> None:
    """Express each node that OpenVINO or TensorRT mishandles as a chain of other operators."""
    steps: list[tuple[str, list[Any]]]
    for node in list(graph):
        (value, *others), dtype = node.inputs or [None], node.outputs[0].dtype
        if node.op_type == "Clip" and dtype and not dtype.is_floating_point():
            # TensorRT's is only for floats.
            steps = [(op, [x]) for op, x in zip(("Max", "Min"), others) if x is not None]
        elif node.op_type == "IsNaN":
            # In OpenVINO 2026.5, a `Where` after `IsNaN` or `IsInf` takes the wrong branch.
            steps = [("Equal", [value]), ("Not", [])]
        elif node.op_type == "IsInf":
            infinity = ir.node("Constant", [], {"value_float": float("inf")})
            graph.insert_before(node, infinity)
            steps = [("Abs", []), ("Equal", [infinity.outputs[0]])]
        else:
            continue
        for op_type, operands in steps:
            graph.insert_before(node, step := ir.node(op_type, [value, *operands]))
            value = step.outputs[0]
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, value)


def _inline_functions(model: ir.Model) -> onnx.ModelProto:
    graph = ir.to_proto(model)
    header = f'<domain: "{FUNCTION_DOMAIN}", opset_import: ["": {OPSET}]>'
    for text in (*FUNCTIONS, RESIZE_FUNCTION):
        graph.functions.append(onnx.parser.parse_function(header + text))
    return onnx.inliner.inline_local_functions(graph)


def _fold_constants(graph: onnx.ModelProto) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(2):  # the first pass ends by expanding `CastLike`, which blocks folding
            create_session(graph, path := Path(directory, "model.onnx"))
            graph = onnx.load(path)
    del graph.graph.value_info[:]  # it still has the folded values
    del graph.opset_import[:]  # ONNX Runtime lists all of its domains
    graph.opset_import.add(domain="", version=OPSET)
    return graph
