"""`evaluate` for an exported file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ...data.images.decoding import read_record_image
from ...data.prefetch import map_prefetched
from ...data.selection import read_test_data
from ...data.splits.access import build_split
from ...evaluation.evaluator import Evaluator
from ...evaluation.operating_point import require_scores_down_to
from ...inference.detector import Detector
from ...report.page import write_evaluation
from ...utils.log import configure_logging, logger
from ...utils.output_directory import REPORT_NAMES, claim_paths, lock_directory
from ..run_directory import get_evaluation_directory

_USUAL_THRESHOLD = 0.05


def evaluate_onnx(
    detector: Detector,
    data_paths: Sequence[Path],
    output_directory: Path,
    split_name: str | None,
    tile_size: int | None,
    operating_threshold: float | None = None,
    classes: Sequence[str] = (),
) -> None:
    """Score `detector`, which was loaded from an ONNX file, and write its report.

    Args:
        data_paths, split_name, classes: see `read_test_data`.
        tile_size: see `Detector.predict`.
        operating_threshold: see `Evaluation.set_threshold`.
    """
    split = build_split(*read_test_data(data_paths, split_name, detector.history, classes))
    split.require_shared_classes(detector.class_names)
    split, threshold = split.with_classes(detector.class_names), detector.predictor.threshold
    require_scores_down_to(operating_threshold, threshold)
    directory, cfg = get_evaluation_directory(output_directory), detector.cfg
    with lock_directory(directory), configure_logging(None):
        claim_paths(directory, [*REPORT_NAMES, "inference"])
        if threshold > _USUAL_THRESHOLD:
            logger.info(f"The file returns only scores above {threshold:g}, which lowers its AP.")
        limit = max(cfg.TEST.DETECTIONS_PER_IMAGE, 100)
        evaluator = Evaluator(split, limit, directory / "inference")
        read_pixels = partial(read_record_image, pixel_range=cfg.INPUT.PIXEL_RANGE)
        images = map_prefetched(read_pixels, split.records, 1)
        for record, pixels in zip(tqdm(split.records, disable=None, leave=False), images):
            (result,) = detector.predict(pixels[:, :, ::-1], threshold, tile=tile_size)
            evaluator.process([dict(record)], [{"instances": result.instances}])
        evaluator.evaluate()
        if evaluation := evaluator.evaluation:
            evaluation.model_name = detector.checkpoint_path.name
            evaluation.trained_count = detector.history.count_trained(split)
            evaluation.set_threshold(operating_threshold)
            logger.info(evaluation.format_summary())
            write_evaluation(directory, evaluation)
