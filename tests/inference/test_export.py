import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import (
    CLASSES,
    build_shared_directory,
    draw_scene,
    load_json,
    run_cli,
    run_failing_cli,
    write_coco,
)
from models import ADAPTIVE_POOLING, CASCADE, make_config, make_model
from PIL import Image
from stages import enable_slow_stages

from accurate_rcnn import Detector, UserError
from accurate_rcnn.checkpoint import write_checkpoint
from accurate_rcnn.export import export_onnx
from accurate_rcnn.modeling import AccurateOutputLayers

EXACT = {"precision": "fp32", "device": "cpu"}
# Those that we use among the operators that onnx-tensorrt's table lists for TensorRT 11.5.
TENSORRT_OPERATORS = """
Abs Add And Cast Clip Concat Conv DepthToSpace Div Equal Exp Expand Floor Gather GatherElements
GatherND Gemm Greater GreaterOrEqual GridSample Identity Less Log Loop MatMul Max
MaxPool Min Mod Mul NonMaxSuppression Not Or Pad Pow ReduceMin ReduceSum ReduceSumSquare Relu
Reshape Resize RoiAlign Shape Sigmoid Slice Softmax Sqrt Squeeze Sub Tile TopK Transpose Trilu
Unsqueeze Where
"""


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    def export(directory):
        with enable_slow_stages():  # a test checks that the stack traces are removed
            run_cli("export", trained, "--output", directory / "model.onnx", "--threshold", 0.4)

    return build_shared_directory(tmp_path_factory, "onnx", export) / "model.onnx"


@pytest.fixture
def reuse_graph(exported, monkeypatch):
    """Make `export` take the graph of `exported`, since building one is slow."""
    graph = onnx.load(exported)
    monkeypatch.setattr("accurate_rcnn.export.build_graph", lambda *_: graph)
    return graph


@pytest.fixture(scope="module")
def fixed_size(tmp_path_factory):
    """The checkpoint and the file of a cascade with stock's pooling, for images of 100x150."""
    variant = CASCADE | ADAPTIVE_POOLING | {"INPUT.FORMAT": "BGR"}
    # With their initial weights, the predictors give nearly the same output for any features.
    directory, model = tmp_path_factory.mktemp("fixed"), make_model(variant)
    for name, value in model.state_dict().items():
        if name.endswith("bbox_pred.weight"):
            value.normal_(0, 0.3)
    paths = directory / "a.pth", directory / "a.onnx"
    write_checkpoint(paths[0], model, make_config(variant))
    run_cli("export", paths[0], "--output", paths[1], "--size", "100x150", "--threshold", 0)
    return paths


def list_nodes(graph):
    bodies = [x.g for node in graph.node for x in node.attribute if x.HasField("g")]
    return [*graph.node, *(node for body in bodies for node in list_nodes(body))]


def test_export_is_one_file_with_standard_operators_and_class_names(exported):
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    assert [entry.domain for entry in model.opset_import] == [""]
    assert json.loads({p.key: p.value for p in model.metadata_props}["class_names"]) == CLASSES
    assert [path.name for path in exported.parent.iterdir()] == ["model.onnx"]
    assert b"accurate_rcnn/" not in exported.read_bytes()


@pytest.mark.parametrize(
    ("name", "size"),
    [("0", (96, 64)), ("1", (403, 251)), ("2", (70, 51)), ("7", (96, 64)), ("7", (3, 900))],
)
def test_onnx_runtime_gives_the_models_results(trained, exported, data, name, size):
    image = Image.open(data / f"val/{name}.png").resize(size)
    expected = Detector.load(trained, threshold=0.4, **EXACT)(image)
    assert bool(len(expected)) == (name != "7")
    session = onnxruntime.InferenceSession(exported)
    boxes, scores, classes, masks = session.run(
        ["boxes", "scores", "classes", "masks"], {"image": np.asarray(image)}
    )
    # Resizing rounds a few pixels differently, which can change the proposals that vote.
    tolerance = 0.01 if size == (96, 64) else 0.0025 * max(size)
    np.testing.assert_allclose(boxes, expected.pred_boxes.tensor, atol=tolerance)
    np.testing.assert_allclose(scores, expected.scores, atol=0.002)
    assert classes.tolist() == expected.pred_classes.tolist()
    assert (
        masks.shape == (len(expected), *size[::-1])
        and (masks != expected.pred_masks.numpy()).sum() <= 0.001 * masks.size
    )


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_fixed_size_file_gives_the_models_results(fixed_size, runtime):
    checkpoint_path, path = fixed_size
    image, _ = draw_scene(np.random.default_rng(0), size=(150, 100))
    expected = Detector.load(checkpoint_path, threshold=0, **EXACT)(image)
    inputs = {"image": np.array(image)}
    if runtime == "openvino":
        core = pytest.importorskip("openvino").Core()
        outputs = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)
        boxes, scores, classes, masks = outputs.to_tuple()
    else:
        boxes, scores, classes, masks = onnxruntime.InferenceSession(path).run(None, inputs)
    count = len(expected)
    assert count > 5 and len(scores) == 20 and not scores[count:].any() and not masks[count:].any()
    # Rounding may swap two detections with nearly equal scores.
    rows = torch.cdist(expected.pred_boxes.tensor, torch.from_numpy(boxes)).argmin(1).numpy()
    assert classes[rows].tolist() == expected.pred_classes.tolist()
    np.testing.assert_allclose(boxes[rows], expected.pred_boxes.tensor, atol=0.1)
    np.testing.assert_allclose(scores[rows], expected.scores, atol=1e-3)
    assert (masks[rows] != expected.pred_masks.numpy()).sum() < 0.01 * masks.sum()


def test_a_fixed_size_file_keeps_to_tensorrts_operator_table(fixed_size):
    graph = onnx.shape_inference.infer_shapes(onnx.load(fixed_size[1])).graph
    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}
    constants = {x.name: x for x in graph.initializer}
    for value in (*graph.input, *graph.output):
        assert all(dim.dim_value for dim in types[value.name].shape.dim)
    data_types = {name: tensor_type.elem_type for name, tensor_type in types.items()}
    assert [name for name, x in data_types.items() if x == onnx.TensorProto.UINT8] == ["image"]
    assert onnx.TensorProto.DOUBLE not in data_types.values()
    for node in list_nodes(graph):
        assert node.op_type in TENSORRT_OPERATORS.split()
        assert not any(x.name == "antialias" and x.i for x in node.attribute)
        if node.op_type == "Clip":
            assert data_types[node.output[0]] == onnx.TensorProto.FLOAT
        elif node.op_type == "TopK":
            assert onnx.numpy_helper.to_array(constants[node.input[1]]) < 3840
        elif node.op_type in ("ReduceMin", "ReduceSum", "Squeeze", "Unsqueeze"):
            assert set(node.input[1:]) <= constants.keys() | {""}


@pytest.mark.usefixtures("reuse_graph")
def test_int8_prints_the_loss_that_evaluation_finds(trained, data, tmp_path, capsys):
    path = tmp_path / "int8.onnx"
    run_cli("export", trained, "--output", path, "--precision", "int8")
    output = capsys.readouterr().out
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    scores = []
    for model, options in ((trained, ["--precision", "fp32"]), (path, [])):
        run_cli("evaluate", model, "--data", data, "--output", tmp_path / "scores", *options)
        scores.append(load_json(tmp_path / "scores/evaluation.json"))
    for task, name in (("bbox", "box"), ("segm", "mask")):
        exact, quantized = (x[task]["AP"] for x in scores)
        assert (
            f"{name} AP on 8 validation images: {exact:.2f} in fp32, {quantized:.2f} in" in output
        )
    assert scores[1]["bbox"]["AP50"] > 70


@pytest.mark.parametrize("is_onnx", [False, True])
def test_export_keeps_another_programs_file(trained, tmp_path, capsys, is_onnx):
    graph = onnx.helper.make_model(onnx.helper.make_graph([], "other", [], []))
    content, path = graph.SerializeToString() if is_onnx else b"mine", tmp_path / "a.onnx"
    path.write_bytes(content)
    assert "would be overwritten" in run_failing_cli(capsys, "export", trained, "--output", path)
    assert path.read_bytes() == content


@pytest.mark.usefixtures("reuse_graph")
@pytest.mark.parametrize("is_empty", [False, True])
def test_export_replaces_an_earlier_export_or_an_empty_file(trained, exported, tmp_path, is_empty):
    path = tmp_path / "a.onnx"
    path.write_bytes(b"" if is_empty else exported.read_bytes())
    previous_inode = path.stat().st_ino
    run_cli("export", trained, "--output", path, "--threshold", 0.4)
    assert path.stat().st_ino != previous_inode and Detector.load(path).class_names == CLASSES


def test_a_head_that_only_adds_a_loss_is_exported(trained, tmp_path, reuse_graph):
    class LossPredictor(AccurateOutputLayers):
        def losses(self, predictions, proposals):
            return super().losses(predictions, proposals) | {"loss_extra": predictions[0].mean()}

    detector = Detector.load(trained, **EXACT)
    detector.model.roi_heads.box_predictor.__class__ = LossPredictor
    assert export_onnx(detector, tmp_path / "a.onnx").compared_count > 0
    LossPredictor.predict_probs = lambda *_: None
    with pytest.raises(UserError, match="supports_padding"):
        export_onnx(detector, tmp_path / "b.onnx")


def test_a_wrong_graph_is_not_written(trained, tmp_path, capsys, reuse_graph):
    weight = next(x for x in reuse_graph.graph.initializer if x.dims[1:] == [3, 7, 7])
    swapped_channels = onnx.numpy_helper.to_array(weight)[:, ::-1]
    weight.CopyFrom(onnx.numpy_helper.from_array(swapped_channels, weight.name))
    words = "export", trained, "--output", tmp_path / "a.onnx"
    assert "no file was written" in run_failing_cli(capsys, *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--size", "640"], "HEIGHTxWIDTH"),
        (["--size", "0x640"], "HEIGHTxWIDTH"),
        (["--data", "."], "--data is for --precision int8"),
        (["--precision", "int8"], "Give --data"),
    ],
)
def test_bad_options_are_refused(fixed_size, tmp_path, capsys, options, expected):
    words = "export", fixed_size[0], "--output", tmp_path / "a.onnx", *options
    assert expected in run_failing_cli(capsys, *words)


def test_a_detector_and_predict_take_the_file(trained, exported, data, tmp_path):
    image_path, detector = data / "val/0.png", Detector.load(exported)
    actual, expected = (
        detector(image_path),
        Detector.load(trained, threshold=0.4, **EXACT)(image_path),
    )
    assert detector.class_names == CLASSES and len(actual) == len(expected) > 0
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0
    )
    assert (actual.pred_masks != expected.pred_masks).sum() <= 2

    boxes = []
    for model, options in ((exported, []), (trained, ["--precision", "fp32"])):
        options += ["--threshold", 0.6, "--tile", 48, "--output", tmp_path]
        run_cli("predict", model, image_path, *options)
        (record,) = load_json(tmp_path / "predictions.json")
        boxes.append([detection["box"] for detection in record["detections"]])
    assert boxes[0]
    np.testing.assert_allclose(*boxes, atol=0.3)


def test_the_file_knows_its_training_images(exported, data, tmp_path):
    write_coco(tmp_path / "data/new", 3, seed=9)
    shutil.copytree(data / "train", tmp_path / "data/old")
    for options, expected in ([], (3, 0)), (["--split", "all"], (43, 40)):
        run_cli("evaluate", exported, "--data", tmp_path / "data", "--output", tmp_path, *options)
        scores = load_json(tmp_path / "evaluation.json")
        assert (scores["images"], scores["images_trained_on"]) == expected


def test_a_fixed_size_file_takes_other_sizes_in_a_detector(fixed_size):
    image, _ = draw_scene(np.random.default_rng(0), size=(200, 200))
    fitted = Image.new("RGB", (150, 100))
    fitted.paste(image.resize((100, 100), Image.Resampling.BILINEAR))
    actual, expected = map(Detector.load(fixed_size[1]), (image, fitted))
    expected.pred_boxes.scale(2, 2)
    expected.pred_boxes.clip((200, 200))
    expected = expected[expected.pred_boxes.nonempty()]
    assert len(actual) > 3 and actual.pred_masks.shape[1:] == (200, 200)
    torch.testing.assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor)


def test_what_a_file_cannot_do_is_an_error(exported, tmp_path):
    foreign = onnx.load(exported)
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    (tmp_path / "truncated.onnx").write_bytes(exported.read_bytes()[:5000])
    for path, options, expected in [
        (exported, {"threshold": 0.1}, "only scores above 0.4"),
        (exported, {"precision": "int8"}, "need the checkpoint"),
        (tmp_path / "foreign.onnx", {}, "Export the model again"),
        (tmp_path / "truncated.onnx", {}, "truncated"),
        (tmp_path / "missing.onnx", {}, "Cannot read"),
    ]:
        with pytest.raises(UserError, match=expected):
            Detector.load(path, **options)
