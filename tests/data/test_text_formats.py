"""KITTI, DOTA, Open Images, the columns of CSV and YOLO files, and rotated boxes."""

import math

import pytest
from samples import (
    OBJECTS,
    YOLO_ROWS,
    assert_reads_sample,
    build_coco,
    build_labelme,
    build_via,
    get_only_problem,
    list_objects,
    write,
    write_image,
)

from accurate_rcnn import UserError
from accurate_rcnn.data.reading.dataset import read_dataset
from accurate_rcnn.data.reading.formats.yolo.columns import infer_sixth_column

# A 40x10 rectangle, centred on (50, 40) and rotated by 30 degrees.
HALF_WIDTH, HALF_HEIGHT = 10 * math.sqrt(3) + 2.5, 10 + 2.5 * math.sqrt(3)
ENCLOSING_BOX = [50 - HALF_WIDTH, 40 - HALF_HEIGHT, 50 + HALF_WIDTH, 40 + HALF_HEIGHT]
CORNERS = [[35.18, 25.67], [69.82, 45.67], [64.82, 54.33], [30.18, 34.33]]
FLAT_CORNERS = [str(value) for corner in CORNERS for value in corner]
KITTI_ROW = "{} 0.00 0 -1.5 {} {} {} {} 1.6 1.8 3.6 -16.5 2.3 58.4 1.5\n"
KITTI_ROWS = "".join(KITTI_ROW.format(name, *box) for name, box in OBJECTS)


def format_elements(names, values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in zip(names.split(), values))


def format_voc(content):
    return f"<annotation><object><name>cat</name>{content}</object></annotation>"


def build_rotated_labelme(shape_type):
    shape = {"label": "cat", "shape_type": shape_type, "points": CORNERS, "direction": 0.52}
    return build_labelme() | {"shapes": [shape]}


def build_coco_box(**fields):
    return build_coco() | {"annotations": [{"image_id": 1, "category_id": 1} | fields]}


def list_flags(dataset, flag):
    return [item.get(flag, 0) for item in dataset.splits["train"][0]["annotations"]]


BNDBOX = f"<bndbox>{format_elements('xmin ymin xmax ymax', (30, 35, 70, 45))}</bndbox>"
ROBNDBOX = f"<robndbox>{format_elements('cx cy w h angle', (50, 40, 40, 10, 0.5236))}</robndbox>"
ATTRIBUTE = "<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
QUADRILATERAL = f"<bndbox>{format_elements('x0 y0 x1 y1 x2 y2 x3 y3', FLAT_CORNERS)}</bndbox>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", format_voc(BNDBOX + ATTRIBUTE)),
        ("a.xml", format_voc(BNDBOX + ROBNDBOX)),
        ("a.xml", format_voc(QUADRILATERAL)),
        ("a.txt", "0 0.5 0.5 0.4 0.125 -30"),
        ("a.txt", "0 0.5 0.5 0.4 0.125 2.618"),
        ("a.txt", "0 " + " ".join(f"{x / 100} {y / 80}" for x, y in CORNERS)),
        ("a.txt", "0 " + " ".join(f"{x / 100} {y / 80}" for x, y in CORNERS) + " 0.93"),
        ("a.txt", " ".join(FLAT_CORNERS) + " cat"),
        ("a.json", build_rotated_labelme("rotation")),
        ("a.json", build_rotated_labelme("oriented_rectangle")),
        ("x.json", build_coco_box(bbox=[50, 40, 40, 10, 30])),
        ("x.csv", "file,class,xmin,ymin,xmax,ymax,rotation\na.jpg,cat,30,35,70,45,30"),
        ("x.csv", "file,class,cx,cy,width,height,theta\na.jpg,cat,50,40,40,10,0.5236"),
        ("x.csv", "file,class,cx,cy,w,h,Angle (deg)\na.jpg,cat,50,40,40,10,30"),
        ("x.csv", "file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat," + ",".join(FLAT_CORNERS)),
    ],
)
def test_rotated_box_becomes_enclosing_box(image_directory, name, content):
    write(image_directory / name, content)
    ((_, box),) = list_objects(read_dataset(image_directory))
    assert box == pytest.approx(ENCLOSING_BOX, abs=0.01)


def test_rotated_ellipse_has_exact_enclosing_box(image_directory):
    content = build_via()
    shape = {"name": "ellipse", "cx": 50, "cy": 40, "rx": 30, "ry": 10, "theta": math.pi / 4}
    content["a.jpg1"]["regions"][0]["shape_attributes"] = shape
    write(image_directory / "x.json", content)
    radius = math.sqrt(500)
    expected = [50 - radius, 40 - radius, 50 + radius, 40 + radius]
    assert list_objects(read_dataset(image_directory))[0][1] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.xml", format_voc(BNDBOX + "<angle>30</angle>"), "<angle> is not applied"),
        ("a.json", build_rotated_labelme("spline"), "'spline' is not supported"),
        ("x.json", build_coco_box(bbox=[30, 35, 40, 10], angle=30), "`angle` is not applied"),
        ("x.json", build_coco_box(bbox=[50, 40, 40, 10, 30]), "five numbers"),
        ("x.csv", "a.jpg,30,35,70,45,cat,30", "not read: column #7"),
        ("x.csv", "file,class,x1,y1,x2,y2,tilt\na.jpg,cat,1,2,30,40,9", "not read: tilt"),
        ("x.csv", "file,class,x,y,w,h\na.jpg,cat,1,2,30,40", "top left corner"),
        ("a.txt", KITTI_ROWS + "cat 1 2 30 40", "Line 3: 'cat 1 2 30 40' does not have KITTI's"),
    ],
)
def test_unknown_field_is_reported(image_directory, name, content, expected_message):
    write(image_directory / name, content)
    assert expected_message in get_only_problem(image_directory).message


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("x.json", build_coco_box(bbox=[50, 40, 40, 10, 0.52]), "radians or a score"),
        ("x.csv", "file,class,x,y,w,h,angle\na.jpg,cat,1,2,30,40,9", "corner or centre"),
        ("x.csv", "file,animal,x1,y1,x2,y2\na.jpg,cat,1,2,30,40", "Rename one of animal"),
        ("x.csv", "file,class,x1,y1,x2,y2,score\na.jpg,cat,1,2,30,40,0.4", "Remove the scores"),
        ("x.csv", "filename,region_shape_attributes\na.jpg,{", "in line 2 is not JSON"),
        ("x.csv", 'id,annotation_id,lead_time,label\n1,1,3,?[{"x":1', "in line 2 is not JSON"),
    ],
)
def test_ambiguous_file_raises(image_directory, name, content, expected_message):
    write(image_directory / name, content)
    with pytest.raises(UserError, match=expected_message):
        read_dataset(image_directory)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([[0.91, 0.35], [1.0]], "ignore"),
        ([[1, 2, -1, -1], [2, 3]], "ignore"),
        ([[frame, frame + 1, frame + 2] for frame in range(100)], "ignore"),
        ([[1041, 1050], [1050]], "ignore"),
        ([[90], [89], [91]] * 2, "degrees"),
        ([[45, 45], [10]], "degrees"),
        ([[-30], [12]], "degrees"),
        ([[12.5], [170.25]], "degrees"),
        ([[-0.4], [1.57]], "radians"),
        ([[101, 102]] * 5, None),
        ([[0.0], [0.785]], None),
        ([[3, 3]], None),
        ([[1200.5]], None),
    ],
)
def test_meaning_of_sixth_yolo_column(files, expected):
    assert infer_sixth_column([[(0, value) for value in values] for values in files]) == expected


def test_percentages_after_upright_yolo_boxes_do_not_rotate_them(image_directory):
    write(image_directory / "a.txt", YOLO_ROWS.replace("\n", " 87.5\n"))
    write(image_directory / "classes.txt", "cat\ndog")
    assert list_objects(read_dataset(image_directory)) == OBJECTS
    assert "sixth column is not read" in get_only_problem(image_directory).message


def test_data_yaml_states_sixth_column(image_directory):
    write(image_directory / "a.txt", "0 0.5 0.5 0.4 0.125 30")
    write(image_directory / "data.yaml", "names: [cat]")
    assert "sixth column is not read" in get_only_problem(image_directory).message
    for meaning, expected in (("degrees", ENCLOSING_BOX), ("ignore", [30, 35, 70, 45])):
        write(image_directory / "data.yaml", f"names: [cat]\nsixth_column: {meaning}")
        dataset = read_dataset(image_directory)
        assert list_objects(dataset)[0][1] == pytest.approx(expected, abs=0.01)
        assert dataset.problems == []


def test_official_kitti_layout(tmp_path):
    for stem in ("000000", "000001"):
        for directory in ("training", "testing"):
            write_image(tmp_path / f"{directory}/image_2/{stem}.png")
            write(tmp_path / f"{directory}/calib/{stem}.txt", "P0:" + " 7.2e+02" * 12)
    ignored_row = KITTI_ROW.format("DontCare", 1, 2, 9, 9)
    write(tmp_path / "training/label_2/000000.txt", ignored_row + KITTI_ROWS)
    write(tmp_path / "training/label_2/000001.txt", "")
    for split, stems in {"train": "000000", "val": "000001", "test": "000000\n000001"}.items():
        write(tmp_path / f"ImageSets/{split}.txt", stems)
    dataset = read_dataset(tmp_path)
    assert (dataset.format, list(dataset.splits)) == ("KITTI", ["train", "val"])
    assert list_objects(dataset) == [*OBJECTS, ("cat", [1, 2, 9, 9]), ("dog", [1, 2, 9, 9])]
    assert list_flags(dataset, "iscrowd") == [0, 0, 1, 1] and list_objects(dataset, "val") == []
    assert [problem.kind for problem in dataset.problems] == ["image without labels"] * 2


def test_dota_header_and_difficulty(image_directory):
    rows = "10 20 50 20 50 60 10 60 cat 0\r\n60 8 90 8 90 40 60 40\tdog 1\r\n"
    write(image_directory / "labelTxt/a.txt", "imagesource:GoogleEarth\r\ngsd:null\r\n" + rows)
    dataset = assert_reads_sample(image_directory)
    assert dataset.format == "DOTA" and list_flags(dataset, "difficult") == [0, 1]


@pytest.mark.parametrize("value_count", [8, 9, 14])
def test_yolo_rows_with_as_many_columns_stay_yolo(image_directory, value_count):
    values = [0.1, 0.1, 0.5, 0.1, 0.9, 0.1, 0.9, 0.9, 1, 1, 0.5, 0.9, 0.1, 0.9][:value_count]
    write(image_directory / "a.txt", " ".join(map(str, [0, *values])))
    assert read_dataset(image_directory).format == "YOLO"


def test_open_images_groups_names_and_absent_images(image_directory):
    rows = ["ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf"]
    rows += ["a,xclick,/m/1,1,0.1,0.5,0.25,0.75,1,-1", "a,xclick,/m/2,1,0.6,0.9,0.1,0.5,0,1"]
    rows += [f"{name},xclick,/m/3,1,0.1,0.5,0.25,0.75,0,0" for name in "bcd"]
    write(image_directory / "labels/detections.csv", "\n".join(rows))
    assert "/m/1, /m/2 have no name" in read_dataset(image_directory).problems[1].message
    write(image_directory / "metadata/classes.csv", "/m/1;cat\n/m/2;dog\n/m/3;bird")
    for path in (image_directory, image_directory / "labels/detections.csv"):
        dataset = read_dataset(path)
        assert dataset.classes == ["cat", "dog"] and list_objects(dataset) == OBJECTS
        assert list_flags(dataset, "iscrowd") == [0, 1]
        assert "3 of its 4 images are absent" in get_only_problem(path).message


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("filename,name,xmin,ymin,xmax,ymax", "a.jpg,{label},{x},{y},{x2},{y2}"),
        ("file,label,x0,y0,x1,y1", "a.jpg,{label},{x},{y},{x2},{y2}"),
        ("name,label,xmin,ymin,xmax,ymax", "a.jpg,{label},{x},{y},{x2},{y2}"),
        ("file,class,name,x1,y1,x2,y2", "a.jpg,{x},{label},{x},{y},{x2},{y2}"),
        ("file,class_id,class_name,x1,y1,x2,y2", "a.jpg,{x},{label},{x},{y},{x2},{y2}"),
        ("file,class,x1,y1,x2,y2,angle,note", "a.jpg,{label},{x},{y},{x2},{y2},0,"),
        (
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
            "{label},{x},{y},{width},{height},a.jpg,100,80",
        ),
    ],
)
def test_csv_column_layouts(image_directory, header, template):
    rows = [
        template.format(label=label, x=x, y=y, x2=x2, y2=y2, width=x2 - x, height=y2 - y)
        for label, (x, y, x2, y2) in OBJECTS
    ]
    write(image_directory / "x.csv", "\n".join([header, *rows]))
    assert_reads_sample(image_directory)


def test_csv_class_column_outranks_name(image_directory):
    rows = ["a.jpg,first,{},{},{},{},{}".format(label, *box) for label, box in OBJECTS]
    write(image_directory / "x.csv", "\n".join(["filename,name,class,xmin,ymin,xmax,ymax", *rows]))
    assert list_objects(read_dataset(image_directory)) == OBJECTS
    assert "not read: name" in get_only_problem(image_directory).message


def test_csv_split_column_and_detections(image_directory):
    write_image(image_directory / "b.jpg")
    header = "file,class,x1,y1,x2,y2"
    rows = "a.jpg,cat,1,2,30,40,train\nb.jpg,dog,1,2,30,40,TEST"
    write(image_directory / "x.csv", f"{header},split\n{rows}")
    write(image_directory / "y.csv", f"{header},score\na.jpg,dog,5,5,9,9,0.4")
    assert list_objects(read_dataset(image_directory), "test") == [("dog", [1, 2, 30, 40])]
    assert get_only_problem(image_directory)[:2] == ("detections beside labels", "y.csv")
