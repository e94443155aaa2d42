"""`DefaultTrainer.test` for a model that runs as a CUDA graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import print_csv_format
from detectron2.evaluation.evaluator import inference_context
from detectron2.utils import comm

from ...data.images.decoding import read_record_image
from ...data.loader import select_rank_records, show_evaluation_progress
from ...data.prefetch import map_prefetched
from ...data.records import Record
from ...evaluation.evaluator import Evaluator
from ...inference.predictor import Predictor
from ...runtime.graphs.runner import has_graph_backend


def run_graphed_test(
    cfg: CfgNode, model: Any, evaluators: Sequence[Evaluator]
) -> dict[str, Any] | None:
    """Score `DATASETS.TEST` in batches, with decoding in threads and resizing on the GPU.

    Returns:
        The results as `DefaultTrainer.test` gives them, or None if the model gets no graph.
    """
    if not has_graph_backend(model):
        return None
    with inference_context(model):
        predictor = Predictor(model, cfg)
        if not predictor.graphs.is_usable():
            return None
        results = {
            name: _score_split(cfg, predictor, evaluator)
            for name, evaluator in zip(cfg.DATASETS.TEST, evaluators)
        }
    return next(iter(results.values())) if len(results) == 1 else results


def _score_split(cfg: CfgNode, predictor: Predictor, evaluator: Evaluator) -> dict[str, Any]:
    records = sorted(select_rank_records(evaluator.split.records), key=_get_shape_order)
    images = map_prefetched(
        partial(read_record_image, pixel_range=cfg.INPUT.PIXEL_RANGE), records, predictor.batch_size
    )
    evaluator.reset()
    predictions = predictor.predict_stream(zip(records, images), lambda pair: pair[1])
    for (record, _), instances in show_evaluation_progress(predictions, len(records)):
        evaluator.process([dict(record)], [{"instances": instances}])
    results = evaluator.evaluate()
    if comm.is_main_process():
        print_csv_format(results)
    return results


def _get_shape_order(record: Record) -> tuple[bool, float]:
    """Group similar shapes. The largest aspect ratio is first, so that its bucket fits the rest."""
    height, width = record.get("height") or 1, record.get("width") or 1
    return height > width, -max(height, width) / min(height, width)
