"""`Detector`: a trained model with its preprocessing."""

import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances

from ..checkpoint import (
    Checkpoint,
    build_class_layer,
    build_weights_layers,
    get_class_names,
    get_switches,
    load_weights,
    read_checkpoint,
)
from ..config import (
    OVERRIDE,
    Layer,
    Origin,
    Source,
    get_default_config,
    get_sources,
    merge_values,
    resolve_config,
)
from ..config.validation import MIN_TILE_SIZE
from ..data.catalog import list_class_name_candidates
from ..data.prefetch import map_prefetched
from ..errors import UserError, escape_control_characters, format_names
from ..evaluation.detections import Detections
from ..evaluation.operating_point import DEFAULT_THRESHOLD
from ..modeling.build import build_model
from ..runtime.deployment import can_deploy, deploy_model
from ..runtime.precision import configure_allocator, cpu_has_int8
from ..structures.limits import MODEL_LIMITS, DetectionLimits
from ..utils.log import logger
from .configuration import build_inference_config
from .limits import find_higher_limits
from .media.inputs import UNREADABLE_PREFIX, Frame, read_inputs
from .media.sources import ImageSource, expand_source, is_collection, load_rgb
from .predictor import Predictor
from .result import Result
from .tiles import detect_in_tiles

Threshold = float | Literal["recommended"]

MAX_INT8_LOSS = 0.3  # AP
_THRESHOLD_KEYS = "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "MODEL.RETINANET.SCORE_THRESH_TEST"


def is_onnx_file(weights: str | os.PathLike) -> bool:
    """Return whether `weights` names an exported file."""
    return Path(weights).suffix.lower() == ".onnx" and not Path(weights).is_dir()


class Detector:
    """A trained model with its preprocessing. Build one with `Detector.load`.

    Threads may share one. Arrays are BGR, as in OpenCV, and tensors are RGB, as in torchvision.

    Attributes:
        class_names: by class index.
        recommended_threshold: the one with the best F1 in validation, or else 0.5.
        threshold: the default of `predict`: that of `load`, or else the recommended one.
    """

    def __init__(self, cfg: CfgNode, checkpoint: Checkpoint) -> None:
        self.class_names = get_class_names(checkpoint, list_class_name_candidates(cfg))
        self.recommended_threshold = checkpoint.threshold or DEFAULT_THRESHOLD
        source = Source(Origin.WEIGHTS, checkpoint.path.name)
        # A stock checkpoint's config is given, and lacks only this project's switches.
        if checkpoint.config is None and not checkpoint.zoo_config:
            layers = [Layer(source, lambda _: get_switches(checkpoint))]
        else:
            layers = build_weights_layers(checkpoint)
        cfg = resolve_config(cfg, [*layers, build_class_layer(self.class_names, source)])
        self.cfg, self.checkpoint_path = cfg, checkpoint.path
        self.history = checkpoint.get_history()
        configure_allocator()
        with torch.random.fork_rng(devices=[]):
            self.model: Any = build_model(cfg).eval().requires_grad_(False)
        load_weights(self.model, checkpoint)
        # By default int8 is used only if calibration measured a loss of at most MAX_INT8_LOSS.
        is_accurate = checkpoint.int8_loss is not None and checkpoint.int8_loss <= MAX_INT8_LOSS
        precision = cfg.MODEL.PRECISION
        self.uses_int8 = False
        if can_deploy(self.model):
            prefers_int8 = precision == "auto" and is_accurate and cpu_has_int8()
            self.uses_int8 = precision == "int8" or prefers_int8
            deploy_model(self.model, self.uses_int8, checkpoint.int8_ranges)
        self.predictor: Any = Predictor(self.model, cfg)
        is_explicit = OVERRIDE in map(get_sources(cfg).get, _THRESHOLD_KEYS)
        self.threshold = self.predictor.threshold if is_explicit else self.recommended_threshold

    @classmethod
    def load(
        cls,
        weights: str | os.PathLike,
        config: str | os.PathLike | CfgNode | None = None,
        *,
        threshold: Threshold | None = None,
        device: str | None = None,
        precision: str | None = None,
        overrides: Sequence[Any] = (),
    ) -> "Detector":
        """Load a model.

        Args:
            weights: a checkpoint, a run directory for its best model, "coco", an `hf://` or
                `detectron2://` name, or an exported `.onnx` file, which runs on the CPU.
            config: only for a stock checkpoint: a file, a zoo name or a config object.
            threshold: the lowest score to return. By default a call uses the config's, 0.05, as
                in Detectron2, and `predict` uses the recommended one.
            device: by default a GPU if there is one.
            precision: "fp32" gives the exact path; by default the fastest that the device has.
            overrides: config KEY, VALUE pairs.
        """
        if is_onnx_file(weights):
            if config or precision or overrides or device not in (None, "cpu"):
                raise UserError(
                    f"{weights} is an exported file, which runs on the CPU as it is. A config, "
                    "overrides, a precision, a GPU, `export` and `audit` need the checkpoint."
                )
            return OnnxDetector(Path(weights).expanduser(), threshold)
        checkpoint = read_checkpoint(weights)
        extra = ["MODEL.PRECISION", precision] if precision else []
        cfg = build_inference_config(checkpoint, config, [*overrides, *extra], device)
        if cfg.TEST.AUG.ENABLED and get_sources(cfg)["TEST.AUG.ENABLED"] == OVERRIDE:
            raise UserError("TEST.AUG.ENABLED applies to evaluation, and not to a Detector.")
        logger.info(f"The model is {checkpoint.path}")
        if threshold is not None:
            threshold = resolve_threshold(threshold, checkpoint.threshold or DEFAULT_THRESHOLD)
            merge_values(cfg, dict.fromkeys(_THRESHOLD_KEYS, threshold), OVERRIDE)
        return cls(cfg, checkpoint)

    def __call__(
        self, images: ImageSource | Iterable[ImageSource], *, tile: int | None = None
    ) -> Any:
        """Detect in one image or in a list, with the model's own threshold and limits.

        Args:
            images: see `load_rgb`. Tensor[N, 3, H, W] counts as a list.
            tile: as in `predict`.

        Returns:
            `Instances` on the CPU, or a list of them for a list.
        """
        is_single, tile_size = not is_collection(images), self._resolve_tile_size(tile)
        sources: list[Any] = [images] if is_single else list(images)  # type: ignore[arg-type]
        # Threads cost more than they save for one image, or for arrays, which need no decoding.
        has_files = len(sources) > 1 and not isinstance(sources[0], np.ndarray | torch.Tensor)
        to_rgb = partial(load_rgb, pixel_range=self.cfg.INPUT.PIXEL_RANGE)
        pixels: Iterable[np.ndarray] = map(to_rgb, sources)
        if has_files:
            pixels = map_prefetched(to_rgb, sources, self.predictor.batch_size)
        if tile_size:
            results: list[Any] = [
                self._detect_image(image, MODEL_LIMITS, tile_size).to_instances(image.shape[:2])
                for image in pixels
            ]
        else:
            stream = self.predictor.predict_stream(pixels, lambda image: image)
            results = [instances for _, instances in stream]
        return results[0] if is_single else results

    def predict(
        self,
        source: ImageSource | Iterable[ImageSource] | int,
        threshold: Threshold | None = None,
        *,
        classes: str | int | Iterable[str | int] | None = None,
        tile: int | None = None,
        keep_unreadable: bool = False,
    ) -> Generator[Result, None, None]:
        """Stream the detections in images, videos or a camera's frames.

        Args:
            source: an image (see `load_rgb`), the path of a video or a directory, an iterable of
                these, or a camera index.
            threshold: the lowest score to return. By default `self.threshold`.
            classes: the names or indices of the classes to return. By default all.
            tile: the side of a tile in the image's pixels, or 0 for no tiling. By default the
                model's `INPUT.TILE_SIZE`.
            keep_unreadable: yield an empty result, with the cause in `status`, for a source that
                cannot be decoded. By default that raises UserError, except that a file in a
                directory is skipped with a warning.

        Returns:
            A generator of one `Result` for each image or frame, in order.
        """
        threshold = self.threshold if threshold is None else threshold
        limits = DetectionLimits(resolve_threshold(threshold, self.recommended_threshold))
        labels, tile_size = self._resolve_classes(classes), self._resolve_tile_size(tile)
        pixel_range = self.cfg.INPUT.PIXEL_RANGE
        inputs, is_camera = expand_source(source, pixel_range), isinstance(source, Integral)

        def generate_results() -> Generator[Result, None, None]:
            # Otherwise the traceback of an exception would keep a camera open.
            with closing(read_inputs(inputs, pixel_range, self.predictor.batch_size)) as decoded:
                frames = decoded if keep_unreadable else filter(_check_frame, decoded)
                for frame, detections in self._detect_frames(frames, limits, tile_size, is_camera):
                    selected = detections[np.isin(detections.labels, labels)]
                    yield Result(frame, selected, self.class_names)

        return generate_results()

    def _detect_frames(
        self, frames: Iterator[Frame], limits: DetectionLimits, tile_size: int, is_camera: bool
    ) -> Iterator[tuple[Frame, Detections]]:
        # Tiles fill a batch by themselves, and a camera's frame must not wait for others.
        if tile_size or is_camera:
            for frame in frames:
                if frame.pixels is None:
                    yield frame, self._build_empty_detections()
                else:
                    yield frame, self._detect_image(frame.pixels, limits, tile_size)
            return
        stream = self.predictor.predict_stream(frames, lambda frame: frame.pixels, limits=limits)
        for frame, instances in stream:
            if frame.pixels is None or instances is None:
                yield frame, self._build_empty_detections()
            else:
                yield frame, self._repeat_if_crowded(frame.pixels, instances, limits)

    def _build_empty_detections(self) -> Detections:
        model = self.cfg.MODEL
        shape = 0, model.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS, 3
        keypoints = np.zeros(shape) if model.KEYPOINT_ON else None
        return Detections.from_arrays([], [], [], [] if model.MASK_ON else None, keypoints)

    def _detect_image(
        self, pixels: np.ndarray, limits: DetectionLimits, tile_size: int
    ) -> Detections:
        def detect_batch(images: list[np.ndarray]) -> list[Detections]:
            results = self.predictor.submit(images, limits)()
            return list(map(partial(self._repeat_if_crowded, limits=limits), images, results))

        if not tile_size:
            return detect_batch([pixels])[0]
        return detect_in_tiles(detect_batch, pixels, tile_size, self.predictor.batch_size)

    def _repeat_if_crowded(
        self, pixels: np.ndarray, instances: Instances, limits: DetectionLimits
    ) -> Detections:
        """Repeat the detection with higher limits for as long as `instances` reaches `limits`."""
        confident_score = min(self.recommended_threshold, 0.5)
        while higher := find_higher_limits(self.cfg, limits, instances.scores, confident_score):
            limits, (instances,) = higher, self.predictor.submit([pixels], higher)()
        return Detections.from_instances(instances)

    def _resolve_tile_size(self, tile: Any) -> int:
        if tile is None:
            return self.cfg.INPUT.TILE_SIZE
        if not isinstance(tile, Integral) or (tile and int(tile) < MIN_TILE_SIZE):
            raise UserError(
                f"tile is {tile!r}; it is a tile's side in pixels, at least {MIN_TILE_SIZE}, "
                "or 0 for no tiling."
            )
        return int(tile)

    def _resolve_classes(self, classes: Any) -> list[int]:
        """Return the indices of `classes`."""
        labels = range(len(self.class_names))
        if classes is None:
            return list(labels)
        classes = classes.tolist() if isinstance(classes, np.ndarray | torch.Tensor) else classes
        keys = list(classes) if is_collection(classes) else [classes]
        if unknown := [key for key in keys if key not in self.class_names and key not in labels]:
            raise UserError(
                f"The model has no class {format_names(map(repr, unknown))}. Its {len(labels):,} "
                f"classes are {format_names(self.class_names, 80)}."
            )
        return [label for label in labels if label in keys or self.class_names[label] in keys]


def resolve_threshold(threshold: Any, recommended: float) -> float:
    """Return `threshold` as a number. Raises UserError unless it is a score or "recommended"."""
    if threshold == "recommended":
        return recommended
    if not isinstance(threshold, Real | torch.Tensor) or not 0 <= float(threshold) <= 1:
        raise UserError(f"The threshold is {threshold!r}; scores run from 0 to 1.")
    return float(threshold)


def _check_frame(frame: Frame) -> bool:
    """Return whether `frame` has pixels. Raises UserError for a named source that has none."""
    if frame.pixels is None:
        message = frame.status.removeprefix(UNREADABLE_PREFIX)
        if not frame.source.is_from_directory:
            raise UserError(message)
        logger.warning(escape_control_characters(f"Skipped: {message}"))
    return frame.pixels is not None


class OnnxDetector(Detector):
    """Runs the file at `path` in ONNX Runtime, on the CPU. `Detector.load` builds one."""

    def __init__(self, path: Path, threshold: Threshold | None) -> None:
        from .onnx_model import OnnxModel, OnnxPredictor, read_onnx_file  # slow to import

        self.model, self.checkpoint_path = OnnxModel(read_onnx_file(path)), path
        self.predictor = predictor = OnnxPredictor(self.model)
        metadata = self.model.metadata
        self.class_names = json.loads(metadata["class_names"])
        self.history = self.model.get_history()
        self.uses_int8 = "int8_loss" in metadata
        recommended = max(float(metadata["recommended_threshold"]), predictor.min_threshold)
        self.threshold = self.recommended_threshold = recommended
        if threshold is not None:
            threshold = predictor.require_threshold(resolve_threshold(threshold, recommended))
            self.threshold = predictor.threshold = threshold
        self.cfg = cfg = get_default_config()
        cfg.INPUT.PIXEL_RANGE = self.model.pixel_range
        cfg.INPUT.TILE_SIZE = int(metadata.get("tile_size", 0))
        cfg.TEST.DETECTIONS_PER_IMAGE = int(metadata["max_detections"])
        cfg.MODEL.MASK_ON = self.model.has_masks
        self._has_reached_limit = False

    def _repeat_if_crowded(
        self, pixels: np.ndarray, instances: Instances, limits: DetectionLimits
    ) -> Detections:
        """The graph's limits are fixed, so this only logs the first crowded image."""
        limit = self.cfg.TEST.DETECTIONS_PER_IMAGE
        if (instances.scores >= self.threshold).sum() >= limit > 0 and not self._has_reached_limit:
            logger.info(f"An image may have more objects than the file's {limit}. Add --tile.")
            self._has_reached_limit = True
        return Detections.from_instances(instances)
