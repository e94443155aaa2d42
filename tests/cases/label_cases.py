"""Writers of the exports of labelling tools. test_label_cases.py has the expected values."""

import base64
import io
import json
import math
from pathlib import Path

from file_cases import HEIGHT, WIDTH, create_parent, draw_scene, write_six_images, write_text
from PIL import Image

# The axis-aligned box of an 80x10 rectangle that is centred on (64, 48) and rotated by 90 degrees.
ROTATED_BOX = (59, 8, 69, 88)
CENTER_BOX = (32, 24, 96, 72)
TWO_BOXES = [(8, 8, 48, 48), (70, 40, 110, 80)]


def write_sidecar_files(directory, content, suffix, boxes=(CENTER_BOX,)):
    """Write six images, and `content` as labels/NAME + `suffix` for each."""
    for name in write_six_images(directory / "images", boxes):
        write_text((directory / "labels" / name).with_suffix(suffix), content)


def format_voc_object(geometry):
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>{size}<object><name>brick</name>{geometry}</object></annotation>"


def format_cvat_box(box, attributes):
    return '<box {} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(attributes, *box)


def build_rectangle_value(box):
    """Return XYXY `box` in Label Studio's percentages."""
    x1, y1, x2, y2 = box
    position = {"x": 100 * x1 / WIDTH, "y": 100 * y1 / HEIGHT, "rotation": 0}
    return position | {"width": 100 * (x2 - x1) / WIDTH, "height": 100 * (y2 - y1) / HEIGHT}


def build_result(region_id, result_type, value):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"id": region_id, "type": result_type, "value": value} | size


def build_task(name, results):
    return {"id": name, "data": {"image": name}, "annotations": [{"result": results}]}


def build_via_image(name, boxes, attributes):
    shapes = [
        {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
        for x1, y1, x2, y2 in boxes
    ]
    regions = [
        {"shape_attributes": shape, "region_attributes": values}
        for shape, values in zip(shapes, attributes, strict=True)
    ]
    return {"filename": name, "size": 1, "regions": regions, "file_attributes": {}}


def write_voc_rotation_attribute(directory):
    """CVAT's VOC export has the unrotated <bndbox> and a `rotation` attribute of 90 degrees."""
    box = "<bndbox><xmin>24</xmin><ymin>43</ymin><xmax>104</xmax><ymax>53</ymax></bndbox>"
    attribute = "<attribute><name>rotation</name><value>90.0</value></attribute>"
    content = format_voc_object(f"{box}<attributes>{attribute}</attributes>")
    write_sidecar_files(directory, content, ".xml", [ROTATED_BOX])


def write_yolo_angle_column(directory):
    """Rows are `class cx cy long_side short_side degrees`, with angles of 90, 89 and 91."""
    for index, name in enumerate(write_six_images(directory, [ROTATED_BOX])):
        row = f"0 0.5 0.5 {80 / WIDTH} {10 / HEIGHT} {(90, 89, 91)[index % 3]}\n"
        write_text((directory / name).with_suffix(".txt"), row)
    write_text(directory / "classes.txt", "brick\n")


def write_rolabelimg_rotated_box(directory):
    """The object has <robndbox> with an angle in radians, and no <bndbox>."""
    fields = f"<cx>64</cx><cy>48</cy><w>80</w><h>10</h><angle>{math.pi / 2}</angle>"
    content = format_voc_object(f"<type>robndbox</type><robndbox>{fields}</robndbox>")
    write_sidecar_files(directory, content, ".xml", [ROTATED_BOX])


def write_dota_text(directory):
    """Rows are four corners in pixels, a class name and a difficulty flag."""
    write_sidecar_files(directory, "32.0 24.0 96.0 24.0 96.0 72.0 32.0 72.0 brick 0\n", ".txt")


def write_kitti_text(directory):
    """Rows have KITTI's 15 columns. The second row is a DontCare region."""
    rows = "Brick 0.00 0 0.0 32.00 24.00 96.00 72.00 0 0 0 0 0 0 0\n"
    rows += "DontCare -1 -1 -10 2.00 2.00 12.00 12.00 -1 -1 -1 -1000 -1000 -1000 -10\n"
    write_sidecar_files(directory, rows, ".txt")


def write_open_images_table(directory):
    """Open Images' columns: `Confidence` is always 1, and coordinates run from 0 to 1."""
    rows = ["ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf"]
    for name in write_six_images(directory / "train"):
        rows.append(f"{Path(name).stem},xclick,/m/0brick,1,0.25,0.75,0.25,0.75,0,0")
    write_text(directory / "train-annotations-bbox.csv", "\n".join(rows))
    write_text(directory / "class-descriptions-boxable.csv", "/m/0brick,Brick\n")


def write_label_studio_rotated_json_min(directory):
    """JSON-MIN for OCR: each region is in `bbox` without a label, and in `label` with one."""
    region = {
        "x": 100 * 69 / WIDTH,
        "y": 100 * 8 / HEIGHT,
        "width": 100 * 80 / WIDTH,
        "height": 100 * 10 / HEIGHT,
    }
    region |= {"rotation": 90, "original_width": WIDTH, "original_height": HEIGHT}
    fields = {"bbox": [region], "label": [region | {"labels": ["brick"]}], "transcription": ["A1"]}
    names = write_six_images(directory / "images", [ROTATED_BOX])
    tasks = [
        {"id": index, "annotation_id": index, "ocr": name} | fields
        for index, name in enumerate(names)
    ]
    write_text(directory / "export.json", tasks)


def write_label_studio_per_region_choices(directory):
    """<Rectangle> has no labels, and a <Choices> result with the same id has the class."""
    results = []
    for box, class_name in zip(TWO_BOXES, ("brick", "tile")):
        value = build_rectangle_value(box)
        results.append(build_result(class_name, "rectangle", value))
        results.append(build_result(class_name, "choices", value | {"choices": [class_name]}))
    names = write_six_images(directory / "images", TWO_BOXES)
    write_text(directory / "export.json", [build_task(name, results) for name in names])


def write_label_studio_bitmask(directory):
    """Each image has a rectangle and a <BitmaskLabels> region, whose value is `imageDataURL`."""
    mask, buffer = Image.new("RGBA", (WIDTH, HEIGHT)), io.BytesIO()
    mask.paste((0, 0, 0, 255), TWO_BOXES[1])
    mask.save(buffer, "PNG")
    url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    results = [
        build_result(
            "a",
            "rectanglelabels",
            build_rectangle_value(TWO_BOXES[0]) | {"rectanglelabels": ["brick"]},
        ),
        build_result("b", "bitmasklabels", {"imageDataURL": url, "bitmasklabels": ["brick"]}),
    ]
    names = write_six_images(directory / "images", TWO_BOXES)
    write_text(directory / "export.json", [build_task(name, results) for name in names])


def write_label_studio_two_images_per_task(directory):
    """A task has `left` and `right` images, and each result's `to_name` selects one."""
    tasks = []
    for index in range(3):
        data, results = {}, []
        for offset, (side, box) in enumerate(zip(("left", "right"), TWO_BOXES)):
            data[side] = f"{side}{index}.png"
            draw_scene(2 * index + offset, [box]).save(create_parent(directory / data[side]))
            value = build_rectangle_value(box) | {"rectanglelabels": ["brick"]}
            results.append(build_result(side, "rectanglelabels", value) | {"to_name": side})
        tasks.append({"id": index, "data": data, "annotations": [{"result": results}]})
    write_text(directory / "export.json", tasks)


def write_label_studio_file_per_task(directory):
    """A target storage has a file per annotation, with `result` and the nested `task`."""
    result = build_result(
        "a", "rectanglelabels", build_rectangle_value(CENTER_BOX) | {"rectanglelabels": ["brick"]}
    )
    for index, name in enumerate(write_six_images(directory / "images")):
        content = {"id": index, "result": [result], "task": {"id": index, "data": {"image": name}}}
        write_text(directory / f"labels/{index}.json", content)


def write_cvat_video_empty_frames(directory):
    """A task of 12 frames. The only track covers frames 0 to 5 and is `outside` at frame 6."""
    for frame in range(12):
        path = directory / f"images/frame_{frame:06}.PNG"
        draw_scene(frame, [CENTER_BOX] * (frame < 6)).save(create_parent(path))
    boxes = "".join(
        format_cvat_box(CENTER_BOX, f'frame="{frame}" outside="{frame // 6}"') for frame in range(7)
    )
    metadata = "<meta><task><size>12</size><start_frame>0</start_frame></task></meta>"
    write_text(
        directory / "annotations.xml",
        f'<annotations>{metadata}<track label="brick">{boxes}</track></annotations>',
    )


def write_via_default_project_attributes(directory):
    """Free-text `name` is unique to each region, and dropdown `type` is the class."""
    images = {}
    for name in write_six_images(directory, TWO_BOXES):
        attributes = [{"name": f"{name[:2]} {label}", "type": label} for label in ("brick", "tile")]
        images[name] = build_via_image(name, TWO_BOXES, attributes)
    definitions = {
        "name": {"type": "text"},
        "type": {"type": "dropdown", "options": {"brick": "", "tile": ""}},
    }
    write_text(
        directory / "via.json",
        {"_via_img_metadata": images, "_via_attributes": {"region": definitions}},
    )


def write_via_dropdown_option_ids(directory):
    """Regions store the option ids "1" and "2", and `_via_attributes` has their descriptions."""
    names = write_six_images(directory, TWO_BOXES)
    images = {
        name: build_via_image(name, TWO_BOXES, [{"class": "1"}, {"class": "2"}]) for name in names
    }
    definitions = {"class": {"type": "dropdown", "options": {"1": "brick", "2": "tile"}}}
    write_text(
        directory / "via.json",
        {"_via_img_metadata": images, "_via_attributes": {"region": definitions}},
    )


def write_via_csv_export(directory):
    """VIA's CSV export has JSON in two columns."""
    shape = json.dumps({"name": "rect", "x": 32, "y": 24, "width": 64, "height": 48}).replace(
        '"', '""'
    )
    rows = [
        "filename,file_size,file_attributes,region_count,region_id,"
        "region_shape_attributes,region_attributes"
    ]
    rows += [
        f'{name},1,"{{}}",1,0,"{shape}","{{""class"":""brick""}}"'
        for name in write_six_images(directory)
    ]
    write_text(directory / "via_export_csv.csv", "\n".join(rows))


def write_cvat_tracks_on_image_task(directory):
    """Tracks of an image task, whose files are numbered from 1. `frame` counts from 0."""
    boxes = ""
    for frame in range(10):
        box = (4 + 10 * frame, 24, 24 + 10 * frame, 72)
        draw_scene(frame, [box]).save(create_parent(directory / f"images/frame_{frame + 1:06}.png"))
        boxes += format_cvat_box(box, f'frame="{frame}" outside="0"')
    metadata = "<meta><task><size>10</size><mode>annotation</mode></task></meta>"
    track = f'<track label="brick">{boxes}</track>'
    write_text(directory / "annotations.xml", f"<annotations>{metadata}{track}</annotations>")


def write_label_studio_unannotated_json_min(directory):
    """JSON-MIN of all tasks. Four of six have no annotation, so their `annotation_id` is null."""
    region = build_rectangle_value(CENTER_BOX) | {"rectanglelabels": ["brick"]}
    region |= {"original_width": WIDTH, "original_height": HEIGHT}
    tasks = [
        {"id": index, "image": name, "annotation_id": None}
        | ({"annotation_id": index, "label": [region]} if index < 2 else {})
        for index, name in enumerate(write_six_images(directory / "images"))
    ]
    write_text(directory / "export.json", tasks)


def write_cvat_project_with_two_subsets(directory):
    """A project of two videos, in Train and Validation. Frame numbers restart in each."""
    tracks = ""
    for task_id, (subset, box) in enumerate(zip(("Train", "Validation"), TWO_BOXES)):
        for frame in range(6):
            path = directory / f"images/{subset}/frame_{frame:06}.PNG"
            draw_scene(6 * task_id + frame, [box]).save(create_parent(path))
        boxes = "".join(format_cvat_box(box, f'frame="{frame}" outside="0"') for frame in range(6))
        tracks += f'<track label="brick" task_id="{task_id}" subset="{subset}">{boxes}</track>'
    write_text(directory / "annotations.xml", f"<annotations>{tracks}</annotations>")
