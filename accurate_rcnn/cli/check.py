"""Count a data set's images and objects, and name its problems."""

import json
import random
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError, escape_control_characters
from . import options

if TYPE_CHECKING:
    from ..data.records import Dataset

_SAMPLE_SIZE_PER_SPLIT = 12


def add_arguments(parser: ArgumentParser) -> None:
    options.add_data(parser)
    options.add_classes(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every problem")
    options.add_output(parser, "draw a sample of the labels here", required=False)


def run(args: Namespace) -> None:
    from ..data.checks.summary import describe_dataset, summarize_dataset
    from ..data.reading.dataset import read_dataset
    from ..data.reading.merging import join_paths, merge_datasets
    from ..data.records import get_training_annotations
    from ..data.splits.access import require_usable
    from ..data.splits.preparation import add_validation_split, clean_training_split, select_classes

    path = join_paths(args.data)
    source_datasets = sources = select_classes(list(map(read_dataset, args.data)), args.classes)
    # Hold out "val" as training would. If that fails, the summary is still useful.
    with suppress(UserError):
        sources = add_validation_split(sources)
    dataset = merge_datasets(path, sources)
    dataset = replace(dataset, splits=dict(dataset.splits))  # the sources are checked below
    clean_training_split(dataset)
    summary = summarize_dataset(dataset)
    if args.json:
        print(json.dumps(summary, indent=1))
    else:
        print(describe_dataset(summary, max_problems_per_type=50))
    if args.output:
        directory_name = escape_control_characters(str(_draw_sample(dataset, args.output)))
        if not args.json:
            print(f"A sample of the labels is drawn in {directory_name}")
    training_records = []
    for source_dataset in source_datasets:
        for split in source_dataset.splits.keys() & {"train", "val"}:
            records = require_usable(source_dataset, split)
            training_records += records if split == "train" else []
    if training_records and not any(map(get_training_annotations, training_records)):
        raise UserError(f"{path} has no objects to train on: its label files name none.")


def _draw_sample(dataset: "Dataset", output_directory: Path) -> Path:
    from ..data.images.decoding import read_record_image
    from ..data.masks import Patch
    from ..data.records import get_training_annotations
    from ..evaluation.detections import Detections
    from ..inference.drawing import draw_detections
    from ..utils.output_directory import DrawingDirectory, require_writable

    require_writable(output_directory)
    directory = DrawingDirectory(output_directory)
    for split, records in dataset.splits.items():
        sample = random.Random(0).sample(records, min(len(records), _SAMPLE_SIZE_PER_SPLIT))
        for number, record in enumerate(sample, 1):
            size = record["height"], record["width"]
            annotations = get_training_annotations(record)
            boxes, labels = ([x[key] for x in annotations] for key in ("bbox", "category_id"))
            masks = [x.get("segmentation") for x in annotations]
            patches = [mask and Patch.from_segmentation(mask, *size) for mask in masks]
            detections = Detections.from_arrays(boxes, [float("nan")] * len(boxes), labels, patches)
            image = draw_detections(read_record_image(record), detections, dataset.classes)
            image.thumbnail((4096, 4096))
            name = f"{split}_{number:02}_{Path(record['file_name']).stem[:60]}"
            image.save(directory.claim_path(name, ".jpg"), quality=90)
    return directory.path
