"""CVAT's XML, for images and for video: boxes, polygons, ellipses and painted masks."""

import posixpath
import re
from collections import defaultdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ....errors import UserError
from ...masks import Patch, compute_bounding_box, parse_numbers
from ...paths import get_directory, get_stem, infer_split
from ...problem_types import ProblemType
from . import geometry
from .geometry import Shape
from .labels import Entry, Labels


class _Frame(NamedTuple):
    name: str
    task_id: str | None
    size: tuple[Any, Any]
    shapes: list[tuple[Any, Any]]  # each element, with the element that has its label
    is_path: bool = False  # whether `name` is relative to the annotation file


def add_cvat_file(labels: Labels, root: Any, source: str, images: list[str]) -> None:
    """Add a CVAT file's images to `labels`.

    Args:
        labels: modified in place.
        root: the <annotations> element.
        source: the file's relative path.
        images: the relative paths of all images under the data directory.
    """
    for label in root.iterfind("meta/*/labels/label"):
        if label.findtext("type") not in ("tag", "points", "polyline", "skeleton"):
            labels.register_class(label.findtext("name"))
    # A project has a directory for each subset. Names and frame numbers repeat among them.
    directory_names = {name for path in set(map(get_directory, images)) for name in path.split("/")}
    frames, tracks = defaultdict[Any, dict[int, _Frame]](dict), root.findall("track")
    for index, image in enumerate(root.iterchildren("image")):
        size, shapes = (image.get("width"), image.get("height")), [(item, item) for item in image]
        frame = _Frame(image.attrib["name"], image.get("task_id"), size, shapes)
        frames[image.get("subset")][int(image.get("id", index) if tracks else index)] = frame
    if not frames:
        _add_video_frames(labels, frames, root, source, images)
    size = _read_original_size(root.find("meta"))
    for track in tracks:
        for element in track.iterfind("*[@frame]"):
            number = int(element.get("frame"))
            frame = _Frame(f"frame_{number:06}", track.get("task_id"), size, [])
            frame = frames[track.get("subset")].setdefault(number, frame)
            if element.get("outside") != "1":
                frame.shapes.append((element, track))
    # The other tasks of a data set may have no subset, and are then the training split.
    task_subset = root.findtext("meta/*/subset") or ""
    task_subset = None if infer_split(task_subset) in (None, "train") else task_subset
    for subset, frame_by_number in frames.items():
        prefix = f"{subset}/" if subset and subset in directory_names else ""
        for frame in _select_finished_frames(labels, frame_by_number, source):
            entry = labels.add_entry(source, frame.name if frame.is_path else prefix + frame.name)
            entry.split_path = subset or task_subset
            with entry.catch_parse_errors():
                entry.set_stated_size(*frame.size)
                for element, owner in frame.shapes:
                    if element.tag != "tag":
                        _add_shape(labels, entry, element, owner.attrib)


def _read_original_size(element: Any) -> tuple[Any, Any]:
    if element is None:
        return None, None
    return element.findtext(".//original_size/width"), element.findtext(".//original_size/height")


def _add_video_frames(
    labels: Labels, frames: dict[Any, Any], root: Any, source: str, images: list[str]
) -> None:
    """Add each frame that has an image to `frames`. "CVAT for video" lists no names."""
    project_tasks, offsets = root.findall("meta/project/tasks/task"), defaultdict[Any, int](int)
    for task in project_tasks or root.xpath("meta/task[size] | meta/job[size]"):
        subset = (task.findtext("subset") or "default") if project_tasks else None
        start = offsets[subset] + int(task.findtext("start_frame") or 0)
        step = int(re.sub(r"\D", "", task.findtext("frame_filter") or "") or 1)
        offsets[subset] = start + step * int(task.findtext("size"))
        numbers, paths = range(start, offsets[subset], step), images
        for directory in (get_directory(source), get_stem(source), subset):
            paths = [path for path in paths if f"/{directory}/" in f"/{path}"] or paths
        matches = [re.fullmatch(r"frame_(\d{6,})", get_stem(path)) for path in paths]
        names = {int(match[1]): match[0] for match in matches if match and int(match[1]) in numbers}
        is_image_task = task.findtext("mode") == "annotation"
        if is_image_task and len(paths) != len(numbers) and start not in names:
            raise UserError(
                f"{source} numbers the {len(numbers):,} images of a task without naming them, "
                f"and {len(paths):,} images are beside it. Export it as 'CVAT for images'."
            )
        # Frames that another program extracted have other names, or are numbered from 1.
        if is_path := len(paths) == len(numbers) and (is_image_task or len(names) < len(paths)):
            numeric_order = sorted(
                paths, key=lambda path: re.sub(r"\d+", lambda match: match[0].zfill(20), path)
            )
            paths = sorted(paths) if is_image_task else numeric_order
            if paths != numeric_order or not is_image_task:
                message = (
                    f"Frames are matched to the sorted images, from {paths[0]} to {paths[-1]}. "
                    "Verify them with `check --output`, or export 'CVAT for images'."
                )
                labels.report(ProblemType.AMBIGUOUS_FIELD, source, message)
            base = get_directory(source) or "."
            names = {number: posixpath.relpath(path, base) for number, path in zip(numbers, paths)}
        size = _read_original_size(task if project_tasks else root.find("meta"))
        task_id = task.findtext("id") if project_tasks else None
        for number, name in names.items():
            frames[subset][number] = _Frame(name, task_id, size, [], is_path)


def _select_finished_frames(labels: Labels, frames: dict[int, _Frame], source: str) -> list[_Frame]:
    """Drop the frames after the last label of each mostly empty task. CVAT exports all frames."""
    frames_by_task, selected_frames = defaultdict(list), []
    for number in sorted(frames):
        frames_by_task[frames[number].task_id].append(frames[number])
    for task_frames in frames_by_task.values():
        labelled_ends = [end for end, frame in enumerate(task_frames, 1) if frame.shapes]
        end = frame_count = len(task_frames)
        if len(labelled_ends) < frame_count / 2:
            end = max(labelled_ends, default=0)
            message = (
                f"Only {len(labelled_ends):,} of a task's {frame_count:,} images have labels. The "
                f"{frame_count - end:,} after the last label are left out, and the "
                f"{end - len(labelled_ends):,} before it are background. If the task is finished, "
                "add a tag to its last image."
            )
            labels.report(ProblemType.MOSTLY_EMPTY_TASK, source, message)
        selected_frames += task_frames[:end]
    return selected_frames


def _add_shape(labels: Labels, entry: Entry, element: Any, attributes: Any) -> None:
    if (shape := _read_shape(element, entry)) is None:
        labels.report_empty_shape(entry, element.tag, attributes.get("label"))
        return
    # A group of boxes is a relation between objects, and a group of masks is one object.
    group = attributes.get("group_id") if shape.mask else None
    label = labels.register_class(attributes["label"])
    entry.add_shape(label, None if group == "0" else group, shape)


def _read_shape(element: Any, entry: Entry) -> Shape | None:
    def read_numbers(*names: str) -> list[float]:
        return parse_numbers([element.attrib[name] for name in names])

    degrees = parse_numbers([element.get("rotation") or 0])[0]
    match element.tag:
        case "box":
            return geometry.build_rectangle(read_numbers("xtl", "ytl", "xbr", "ybr"), degrees)
        case "polygon":
            coordinates = re.split("[;,]", element.attrib["points"])
            return geometry.build_polygon(parse_numbers(coordinates))
        case "ellipse":
            x, y, x_radius, y_radius = read_numbers("cx", "cy", "rx", "ry")
            return geometry.build_ellipse(x, y, x_radius, y_radius, degrees)
        case "mask":
            x, y, width, height = map(int, read_numbers("left", "top", "width", "height"))
            geometry.require_mask_size((width, height))
            runs = np.array(list(map(int, element.attrib["rle"].split(","))), np.int64)
            if runs.sum() != width * height:
                raise ValueError(f"the RLE counts do not fill a mask of {width}x{height}")
            pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
            return geometry.build_mask(Patch(x, y, pixels), entry.size)
        case "cuboid":
            corners = product(("tl", "bl", "tr", "br"), "12", "xy")
            names = (f"{axis}{corner}{face}" for corner, face, axis in corners)
            return Shape(compute_bounding_box([read_numbers(*names)]))
        case "points" | "polyline" | "skeleton":
            return None
    raise ValueError(f"<{element.tag}> is not one of CVAT's shapes")
