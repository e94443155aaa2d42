"""Selection, merging and renaming of classes, for `--classes`."""

import csv
from collections.abc import Sequence
from dataclasses import replace

from ...errors import UserError, format_names
from ..records import Dataset, assign_category_ids, match_spellings, relabel_records


def split_class_list(text: str) -> list[str]:
    """Return the comma-separated items of `text`. An item with a comma is in double quotes."""
    return next(csv.reader([text], skipinitialspace=True)) or [""]


def build_class_map(items: Sequence[str], classes: list[str], is_strict: bool) -> dict[str, str]:
    """Return the new name of each class that `items` keep, in their order.

    Args:
        items: each is NAME, which keeps a class, or NEW=OLD, which renames OLD or merges it.
        classes: the classes of the data. One that is named NEW is kept too.
        is_strict: whether a name that is not among `classes` is an error.

    Raises:
        UserError: for such a name, an empty name, or a class with two new names.
    """
    pairs = [
        (item, item) if item in classes or "=" not in item else tuple(item.split("=", 1))
        for item in items
    ]
    class_map: dict[str, str] = {}
    for item, (new_name, old_name) in zip(items, pairs):
        new_name, old_name = new_name.strip(), old_name.strip()
        if not (new_name and old_name):
            raise UserError(f"--classes has {item!r}; each item must be NAME or NEW=OLD.")
        name = match_spellings([old_name], classes)[old_name]
        if is_strict and name not in classes:
            raise UserError(
                f"--classes names {old_name!r}, but the data has {format_names(classes, 30)}."
            )
        new_name = name if new_name == old_name else new_name
        if class_map.setdefault(name, new_name) != new_name:
            raise UserError(f"--classes maps {name!r} to {class_map[name]!r} and {new_name!r}.")
    class_map |= {name: name for name in class_map.values() if name not in class_map}
    return class_map if class_map.keys() & set(classes) else {}


def map_classes(dataset: Dataset, class_map: dict[str, str]) -> Dataset:
    """Return `dataset` with the classes of `class_map`. An image that loses its objects stays."""
    if not class_map:
        return dataset
    spellings = match_spellings(dataset.classes, list(class_map))
    new_names = {name: class_map.get(spellings[name]) for name in dataset.classes}
    classes = list(dict.fromkeys(class_map.values()))
    labels = [classes.index(name) if name else None for name in new_names.values()]
    # Results files keep the data's own category ids.
    default_categories = assign_category_ids(dataset.classes)
    categories = {
        split: {
            key: new_names.get(name) or f"{name} (not selected)"
            for key, name in (dataset.categories.get(split) or default_categories).items()
        }
        for split in dataset.splits
    }
    splits = {name: relabel_records(records, labels) for name, records in dataset.splits.items()}
    return replace(
        dataset, classes=classes, splits=splits, categories=categories, class_map=class_map
    )


def map_predicted_labels(classes: list[str], class_map: dict[str, str]) -> list[int]:
    """Return the label as which each of a model's `classes` is scored, or -1 if it is not."""
    # A model that was trained with `class_map` has the new names already.
    class_map = class_map | {name: name for name in class_map.values()}
    old_names = match_spellings(classes, list(class_map))
    new_names = match_spellings(list(dict.fromkeys(class_map.values())), classes)
    return [
        classes.index(new_names[class_map[old_names[name]]]) if old_names[name] in class_map else -1
        for name in classes
    ]
