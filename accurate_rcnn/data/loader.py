"""Training batches that depend only on the seed and the step, so that a resumed run is exact."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList
from detectron2.data.samplers import RepeatFactorTrainingSampler, TrainingSampler
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from ..errors import UserError
from .records import Record
from .transforms.compositing import Compositor, Example
from .transforms.crops import list_tile_records

Collate = Callable[[list[Example]], Any]


class LoaderError(UserError):
    """A batch could not be loaded. The model is as the last step left it."""


def as_loader_error(error: BaseException) -> LoaderError | None:
    """torch raises a plain RuntimeError for a dead worker, wherever the main thread is."""
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"):
        return LoaderError(
            f"{str(error).strip().rstrip('.')}. If memory ran out, lower DATALOADER.NUM_WORKERS."
        )
    return error if isinstance(error, LoaderError) else None


class TrainingBatch(NamedTuple):
    inputs: Any  # the examples, or what a `Collate` function made of them
    file_names: list[str]


def collate_training_batch(collate: Collate | None, examples: list[Example]) -> TrainingBatch:
    file_names = [str(example.get("file_name")) for example in examples]
    return TrainingBatch(collate(examples) if collate else examples, file_names)


class TrainingBatches:
    """An endless iterable of this rank's microbatches."""

    def __init__(
        self, cfg: CfgNode, records: list[Record], mapper: Callable[[Any], Example]
    ) -> None:
        microbatch_count = comm.get_world_size() * cfg.SOLVER.ACCUMULATE_STEPS
        self.batch_size, remainder = divmod(cfg.SOLVER.IMS_PER_BATCH, microbatch_count)
        if remainder:
            raise UserError(
                f"SOLVER.IMS_PER_BATCH ({cfg.SOLVER.IMS_PER_BATCH}) must be a multiple of the "
                f"number of processes times SOLVER.ACCUMULATE_STEPS ({microbatch_count})."
            )
        self.worker_count = cfg.DATALOADER.NUM_WORKERS
        self.seed, self.rank = max(cfg.SEED, 0), comm.get_rank()
        serialized_records = DatasetFromList(records, copy=False)
        if cfg.INPUT.MOSAIC or cfg.INPUT.COPY_PASTE:
            mapper = Compositor(cfg, serialized_records, mapper)
        self.examples = _SeededExamples(serialized_records, mapper)
        is_grouped = cfg.DATALOADER.ASPECT_RATIO_GROUPING
        self.groups = [is_grouped and r.get("width", 0) > r.get("height", 0) for r in records]
        tile_counts = [len(list_tile_records(x, cfg.INPUT.TILE_SIZE)) for x in records]
        self.variant_counts = [cfg.INPUT.VARIANT_COUNT * count for count in tile_counts]
        self.sampler = _build_sampler(cfg, records, tile_counts, self.seed)

    def __iter__(self) -> Iterator[list[Example]]:
        return _load_batches(self.examples, self._plan_batches(), self.worker_count)

    def load_collated(
        self, start: int, collate: Collate | None = None, pin_memory: bool = False
    ) -> Iterator[TrainingBatch]:
        """Yield the batches from index `start` on. The workers apply `collate` to each."""
        plan = islice(self._plan_batches(), start, None)
        collate = partial(collate_training_batch, collate)
        return _load_batches(self.examples, plan, self.worker_count, collate, pin_memory)

    def _plan_batches(self) -> Iterator[list[tuple[int, list[int]]]]:
        """Yield batches of (record index, seed). Grouping by aspect ratio reduces the padding."""
        pending_batches: dict[bool, list[tuple[int, list[int]]]] = {}
        use_counts = Counter[int]()
        for position, index in enumerate(map(int, self.sampler)):
            if variant_count := self.variant_counts[index]:
                position = use_counts[index] % variant_count * len(self.groups) + index
                use_counts[index] += 1
            batch = pending_batches.setdefault(self.groups[index], [])
            batch.append((index, [self.seed % 2**32, self.rank, position % 2**32]))
            if len(batch) == self.batch_size:
                yield pending_batches.pop(self.groups[index])


def _build_sampler(cfg: CfgNode, records: list[Record], tile_counts: list[int], seed: int) -> Any:
    """An epoch has an image once for each of its tiles with objects."""
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler" and not cfg.INPUT.TILE_SIZE:
        return TrainingSampler(len(records), seed=seed)
    repeats = torch.tensor(tile_counts, dtype=torch.float32)
    if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        repeats *= RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
            records, cfg.DATALOADER.REPEAT_THRESHOLD
        )
    return RepeatFactorTrainingSampler(repeats, seed=seed)


def build_evaluation_loader(
    cfg: CfgNode, records: list[Record], mapper: Callable[[Any], Example]
) -> Any:
    """Return this rank's examples in batches of one, since padding would change their results."""
    rank_records = select_rank_records(records)
    plan = [[(index, [0])] for index in range(len(rank_records))]
    batches = _load_batches(_SeededExamples(rank_records, mapper), plan, cfg.DATALOADER.NUM_WORKERS)
    return show_evaluation_progress(batches, len(rank_records))


def select_rank_records(records: list[Record]) -> list[Record]:
    return records[comm.get_rank() :: comm.get_world_size()]


def show_evaluation_progress(items: Iterable[Any], count: int) -> Any:
    hidden = None if comm.is_main_process() else True
    return tqdm(items, "Evaluating", count, leave=False, delay=2, disable=hidden)


def _load_batches(
    examples: Dataset,
    plan: Any,
    worker_count: int,
    collate: Collate = list,
    pin_memory: bool = False,
) -> Iterator[Any]:
    loader = DataLoader(
        examples,
        batch_sampler=plan,
        num_workers=worker_count,
        collate_fn=partial(_collate_or_find_error, collate),
        pin_memory=pin_memory,
        worker_init_fn=_configure_worker_signals,
        # Python 3.14's default, forkserver, imports torch again and needs a `__main__` guard.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
    )
    try:
        for batch in loader:
            if isinstance(batch, UserError):
                raise LoaderError(*batch.args)
            yield batch
    except (ConnectionError, EOFError) as error:  # a dead worker's shared memory is unavailable
        raise RuntimeError(f"DataLoader worker exited unexpectedly ({error!r})") from error


def _collate_or_find_error(collate: Collate, examples: list[Any]) -> Any:
    error = next((example for example in examples if isinstance(example, UserError)), None)
    return error or collate(examples)


class _SeededExamples(Dataset):
    def __init__(self, records: Any, mapper: Callable[[Any], Example]) -> None:
        self.records, self.mapper = records, mapper

    def __getitem__(self, key: tuple[int, list[int]]) -> Example | UserError:
        index, seed = key
        np.random.seed(seed)  # Detectron2's augmentations draw from the global generator
        try:
            return self.mapper(self.records[index])
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _configure_worker_signals(_worker: int) -> None:
    """Exit with 0 on SIGTERM. torch would raise in the parent before it saves a checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
