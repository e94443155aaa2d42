"""Plant label errors in a data set, train on it, and count how many `accurate-rcnn audit` finds.

    python -m benchmarks.audit --data DATA --output DIR [arguments of accurate-rcnn train]

One error goes into each of 5% of the training images, on a uniformly drawn object. An error is
found if a suspect in the same image has IoU 0.5 with its original or its altered box, within a
list twice as long as the number of errors. Real errors of the data count as false alarms.
"""

import argparse
import shutil
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from accurate_rcnn import cli
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.records import Record, get_training_annotations
from accurate_rcnn.errors import UserError, exit_on_user_error
from accurate_rcnn.evaluation.detections import compute_ious, to_xywh
from accurate_rcnn.utils.files import read_json, write_json

ERROR_TYPES = ("missing", "wrong_class", "loose_box", "spurious")
_IMAGE_FRACTION = 0.05
_LOOSE_IOU_RANGE = 0.4, 0.6
_MAX_SPURIOUS_IOU = 0.1
_MIN_MATCH_IOU = 0.5
_PROPOSAL_COUNT = 200

PlantedError = dict[str, Any]  # "file", "type", and "boxes": the original and the altered one


def plant_errors(
    records: list[Record], class_count: int, seed: int
) -> tuple[list[Record], list[PlantedError]]:
    """Alter one label in each of 5% of `records`, cycling through the error types.

    Args:
        records: the training images. They are not modified.
        class_count: with 1, there are no "wrong_class" errors.

    Returns:
        The altered copy of `records`, and the errors.
    """
    generator, records, errors = np.random.default_rng(seed), deepcopy(records), list[Any]()
    error_types = [name for name in ERROR_TYPES if class_count > 1 or name != "wrong_class"]
    error_count = max(round(_IMAGE_FRACTION * len(records)), len(error_types))
    for index in generator.permutation(len(records)):
        record, error_type = records[index], error_types[(len(errors) + seed) % len(error_types)]
        if boxes := _alter_label(record, error_type, class_count, generator):
            errors.append({"file": record["file_name"], "type": error_type, "boxes": boxes})
        if len(errors) == error_count:
            return records, errors
    raise UserError(f"Only {len(errors)} of {error_count} errors fit into the training images.")


def _alter_label(
    record: Record, error_type: str, class_count: int, generator: np.random.Generator
) -> list[list[float]]:
    """Modify `record` in place, and return the error's boxes, or [] if the image has no room."""
    if not (annotations := get_training_annotations(record)):
        return []
    annotation = annotations[generator.integers(len(annotations))]
    box = annotation["bbox"]
    size, extent = np.subtract(box[2:], box[:2]), np.array([record["width"], record["height"]])
    if error_type == "missing":
        record["annotations"].remove(annotation)
        return [box]
    if error_type == "wrong_class":
        shift = int(generator.integers(1, class_count))
        annotation["category_id"] = (annotation["category_id"] + shift) % class_count
        return [box]
    if error_type == "loose_box":
        margins = generator.uniform(0, 0.5, (_PROPOSAL_COUNT, 4)) * np.append(-size, size)
        proposals = (box + margins).clip(0, np.tile(extent, 2))
        ious = _compute_ious(proposals, [box])[:, 0]
        for altered in proposals[(ious >= _LOOSE_IOU_RANGE[0]) & (ious <= _LOOSE_IOU_RANGE[1])]:
            annotation["bbox"] = altered.tolist()
            return [box, altered.tolist()]
        return []
    corners = generator.random((_PROPOSAL_COUNT, 2)) * (extent - size)
    proposals = np.hstack([corners, corners + size])
    ious = _compute_ious(proposals, [other["bbox"] for other in record["annotations"]])
    for altered in proposals[ious.max(1) <= _MAX_SPURIOUS_IOU]:
        record["annotations"].append(annotation | {"bbox": altered.tolist()})
        return [altered.tolist()]
    return []


def _compute_ious(first: Any, second: Any) -> np.ndarray:
    return compute_ious(np.array(first, float), np.array(second, float))


def write_planted_copy(data: Path, directory: Path, seed: int) -> list[PlantedError]:
    """Copy `data` into `directory` as COCO boxes, with errors in its training split.

    Returns:
        The errors, whose "file" is the name of the image in `directory/train`.
    """
    dataset = read_dataset(data)
    train, errors = plant_errors(dataset.splits["train"], len(dataset.classes), seed)
    for split, records in (dataset.splits | {"train": train}).items():
        (directory / split).mkdir(parents=True)
        images, annotations = list[Any](), list[Any]()
        for image_id, record in enumerate(records, 1):
            name = Path(record["file_name"]).name
            if (directory / split / name).exists():
                raise UserError(f"Two images of the split {split} are named {name}.")
            shutil.copyfile(record["file_name"], directory / split / name)
            size = {"width": record["width"], "height": record["height"]}
            images.append({"id": image_id, "file_name": name, **size})
            for annotation in record["annotations"]:
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": annotation["category_id"] + 1,
                        "bbox": to_xywh(np.array([annotation["bbox"]]))[0].tolist(),
                        "iscrowd": annotation.get("iscrowd", 0),
                    }
                )
        categories = [{"id": key, "name": name} for key, name in enumerate(dataset.classes, 1)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_json(directory / split / "labels.json", content, indent=None)
    return [error | {"file": Path(error["file"]).name} for error in errors]


def match_suspects(errors: list[PlantedError], suspects: list[Any]) -> list[str | None]:
    """Return each error's type according to the first `2 * len(errors)` suspects, or None."""
    return [
        next(
            (
                suspect["type"]
                for suspect in suspects[: 2 * len(errors)]
                if Path(suspect["file"]).name == Path(error["file"]).name
                and _compute_ious([suspect["box"]], error["boxes"]).max() >= _MIN_MATCH_IOU
            ),
            None,
        )
        for error in errors
    ]


def format_recall(errors: list[PlantedError], reported_types: list[str | None]) -> str:
    """Return a table of the errors that were found, by type and in all."""
    rows = []
    for name in (*ERROR_TYPES, "all"):
        if pairs := [
            (error["type"], reported)
            for error, reported in zip(errors, reported_types)
            if name in (error["type"], "all")
        ]:
            found_count = sum(reported is not None for _, reported in pairs)
            typed_count = sum(planted == reported for planted, reported in pairs)
            rows.append([name, len(pairs), found_count, found_count / len(pairs), typed_count])
    return tabulate(rows, ["type", "planted", "found", "fraction", "as that type"], floatfmt=".2f")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--output", required=True, type=Path, help="gets data/, run/ and audit/")
    parser.add_argument("--seed", type=int, default=0, help="of the planting")
    parser.add_argument("--plant-only", action="store_true", help="write DIR/data and stop")
    args, train_arguments = parser.parse_known_args(argv)
    data, run, audit = (args.output / name for name in ("data", "run", "audit"))
    source, planted_path = [str(args.data.resolve()), args.seed], args.output / "planted.json"
    if not planted_path.exists():
        errors = write_planted_copy(args.data, data, args.seed)
        write_json(planted_path, {"source": source, "errors": errors})
    planted = read_json(planted_path)
    if planted["source"] != source:
        raise UserError(f"{args.output} is for the --data and --seed {planted['source']}.")
    print(f"{data} has {len(planted['errors'])} planted errors.")
    if args.plant_only:
        return
    if not (run / "model_final.pth").exists():
        cli.main(["train", "--data", str(data), "--output", str(run), *train_arguments])
    cli.main(["audit", str(run), "--data", str(data), "--split", "train", "--output", str(audit)])
    reported_types = match_suspects(planted["errors"], read_json(audit / "suspects.json"))
    print(format_recall(planted["errors"], reported_types))


if __name__ == "__main__":
    with exit_on_user_error():
        main()
