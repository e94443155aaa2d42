"""Label Studio's exports: JSON, JSON-MIN, CSV, and the files of a target storage."""

import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from .....errors import format_names
from ....paths import IMAGE_SUFFIXES, get_directory, get_suffix
from ....problem_types import ProblemType
from ..labels import CLASS_WORDS, DEFAULT_CLASS, Labels, name_invalid_file
from ..table.columns import Table
from .regions import GEOMETRY_KEYS, Region, add_regions, merge_results

Task = dict[str, Any]


def is_label_studio(content: Any) -> bool:
    task = content[0] if isinstance(content, list) and content else content
    if not isinstance(task, dict):
        return False
    is_json_min = isinstance(content, list) and "id" in task
    return (
        (isinstance(task.get("data"), dict) and bool(task.keys() & {"annotations", "completions"}))
        or (isinstance(task.get("task"), dict) and "result" in task)
        or (is_json_min and ("annotation_id" in task or any(map(_convert_regions, content[:100]))))
    )


def convert_table(table: Table) -> list[Task]:
    """Convert a CSV export to JSON-MIN.

    Args:
        table: the parsed file, whose cells have regions as JSON.

    Returns:
        One record per row.
    """
    records = []
    for line_number, row in table.rows.items():
        record = {
            table.titles[key]: table.parse_json_cell(line_number, key)
            if re.search(r'^\["|"(x|original_width)":', text)
            else text
            for key, text in row.items()
        }
        records.append(record | {"id": row.get("id"), "annotation_id": row.get("annotationid")})
    return records


def add_label_studio_files(labels: Labels, contents: dict[str, Any]) -> None:
    """Add the annotated tasks of all files to `labels`, ignoring `predictions`.

    Args:
        labels: modified in place.
        contents: the parsed JSON by relative path.
    """
    # JSON-MIN has a record, and a target storage has a file, for each annotation of a task.
    tasks: dict[Any, tuple[str, Task, list[Any]]] = {}
    for source, content in contents.items():
        scope = source if isinstance(content, list) else get_directory(source)
        for record in content if isinstance(content, list) else [content]:
            with name_invalid_file(source, labels.format):
                task, versions = _split_record(record)
                key = scope, str(task.get("id")), str(_list_images(task.get("data", task)))
                tasks.setdefault(key, (source, task, []))[2].extend(versions)
    tasks_by_scope = defaultdict(list)
    for (scope, *_), (source, task, versions) in tasks.items():
        with name_invalid_file(source, labels.format):
            images = _list_images(task.get("data", task)) or {"": f"task {task.get('id')}"}
            if version := _select_version(labels, versions, source, next(iter(images.values()))):
                regions = merge_results(version["result"])
                tasks_by_scope[scope].append((source, images, regions))
    for scope, scope_tasks in tasks_by_scope.items():
        with name_invalid_file(scope, labels.format):
            _add_tasks(labels, scope_tasks)


def _split_record(record: dict[str, Any]) -> tuple[Task, list[Any]]:
    """Return the task and its annotations, from a record of any export."""
    if "result" in record and isinstance(record.get("task"), dict):
        return record["task"], [record]
    if "data" in record:
        return record, record.get("annotations") or record.get("completions") or []
    results = _convert_regions(record)
    is_annotated = results or record.get("annotation_id") not in (None, "")
    return record, [{"id": record.get("annotation_id"), "result": results}] if is_annotated else []


def _convert_regions(record: Any) -> list[dict[str, Any]]:
    """Return the results of a JSON-MIN record, which has no region ids and no result types."""
    results, ids = list[dict[str, Any]](), dict[tuple[str, bool], int]()
    fields = record.items() if isinstance(record, dict) else ()
    for field, values in fields:
        for value in values if isinstance(values, list) else ():
            if not isinstance(value, dict):
                continue
            has_label = any(key.endswith("labels") for key in value)
            is_annotated_shape = "x" in value and "annotation_id" in record
            if has_label or "original_width" in value or is_annotated_shape:
                # Two controls repeat a region's geometry: one draws it and one labels it.
                geometry = str([value.get(key) for key in GEOMETRY_KEYS])
                region_id = ids.pop((geometry, not has_label), None)
                if region_id is None:
                    region_id = ids[geometry, has_label] = len(results)
                results.append({"id": region_id, "to_name": field, "value": value})
    # A per-region choice is reduced to its text, in the order of the regions.
    region_ids = list(dict.fromkeys(result["id"] for result in results))
    for field, values in fields:
        texts = [values] if isinstance(values, str) else values
        if not (isinstance(texts, list) and len(texts) == len(region_ids)):
            continue
        if any(word in field.lower() for word in (*CLASS_WORDS, "choice", "type")):
            results += [
                {"id": key, "type": "choices", "from_name": field, "value": {"choices": [text]}}
                for key, text in zip(region_ids, texts)
                if isinstance(text, str)
            ]
    return results


def _list_images(data: dict[str, Any]) -> dict[str, str]:
    """Return the image paths in `data` by key. The items of a list have keys such as `pages[0]`."""
    images = {}
    for key, value in data.items():
        for index, text in enumerate(value if isinstance(value, list) else [value]):
            # A local storage URL has the path in `?d=`.
            path = unquote(text.split("?d=")[-1].partition("?")[0]) if isinstance(text, str) else ""
            if get_suffix(path) in IMAGE_SUFFIXES:
                images[f"{key}[{index}]" if isinstance(value, list) else key] = path
    return images


def _select_version(labels: Labels, versions: list[Any], source: str, image: str) -> Any:
    """Return the annotation that is marked as ground truth, or else the newest, or None."""
    versions = [item for item in versions if not (item.get("was_cancelled") or item.get("skipped"))]
    versions.sort(key=lambda item: (bool(item.get("ground_truth")), str(item.get("id")).zfill(20)))
    if len(versions) > 1 and not versions[-1].get("ground_truth"):
        message = f"{image} has {len(versions)} annotations, and the last is read."
        labels.report(ProblemType.LABELLED_TWICE, source, message)
    return versions[-1] if versions else None


def _add_tasks(labels: Labels, tasks: list[tuple[str, dict[str, str], list[Region]]]) -> None:
    """Add the (source, images, regions) of each task of one project."""
    all_regions = [region for *_, regions in tasks for region in regions]
    targets = {region.get("to_name") for region in all_regions}
    has_labels = any(key.endswith("labels") for region in all_regions for key in region)
    has_classes = has_labels or any(region["controls"] for region in all_regions)
    if all_regions and not has_classes:
        message = f"No region has a label or a choice, so all are '{DEFAULT_CLASS}'."
        labels.report(ProblemType.NO_CLASS_NAMES, tasks[0][0], message)
    for source, images, regions in tasks:
        # One image may be named twice, as by its URL and by its file name.
        first_key, first_path = next(iter(images.items()))
        aliases = [path for path in images.values() if _is_same_image(path, first_path)]
        keys = [key for key in images if key == first_key or images[key] not in aliases]
        key_by_target = {x: _match_image_key(x, keys, len(targets) == 1) for x in targets}
        # An image that no region of the project refers to may be a reference or a thumbnail.
        regions_by_key: dict[Any, list[Region]] = {
            key: [] for key in keys if key in key_by_target.values() or key.endswith("]")
        } or {first_key: []}
        for region in regions:
            key = key_by_target[region.get("to_name")]
            if "item_index" in region and len(keys) > 1:
                key = _match_image_key(f"[{region['item_index']}]", keys)
            regions_by_key.setdefault(key, []).append(region)
        is_unresolved = regions_by_key.pop(None, None)
        for key, image_regions in regions_by_key.items():
            entry = labels.add_entry(source, images[key])
            entry.names += aliases[1:] if key == first_key else []
            with entry.catch_parse_errors():
                if is_unresolved:
                    raise ValueError(
                        f"no `to_name` or `item_index` selects one of {format_names(keys)}. "
                        "Export JSON, with each <Image> named after its key"
                    )
                add_regions(labels, entry, image_regions, None if has_classes else DEFAULT_CLASS)


def _is_same_image(first: str, second: str) -> bool:
    shorter, longer = sorted((first, second), key=len)
    return longer == shorter or longer.endswith((f"/{shorter}", f"-{shorter}"))


def _match_image_key(target: Any, keys: list[str], is_only_target: bool = False) -> str | None:
    """Return the data key of the <Image> tag `target`. Exports lack the config that joins them."""
    name = str(target).lower()
    digits = re.findall(r"\d+", name)
    for matches in (
        keys,
        [key for key in keys if key.lower() == name],
        [key for key in keys if name in key.lower() or key.lower() in name],
        [key for key in keys if digits and re.findall(r"\d+", key) == digits],
        [key for key in keys if key.lower() == "image" and is_only_target],
    ):
        if len(matches) == 1:
            return matches[0]
    return None
