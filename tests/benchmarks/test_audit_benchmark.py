import pytest
from helpers import load_json

from accurate_rcnn import UserError
from accurate_rcnn.data.reading.dataset import read_dataset
from benchmarks.audit import ERROR_TYPES, format_recall, main, match_suspects


def list_labels(path):
    return {
        (split, record["file_name"].rpartition("/")[2], x["category_id"], *map(round, x["bbox"]))
        for split, records in read_dataset(path).splits.items()
        for record in records
        for x in record["annotations"]
    }


def test_the_copy_differs_by_exactly_the_planted_errors(data, tmp_path):
    arguments = ["--data", str(data), "--output", str(tmp_path), "--plant-only"]
    main(arguments)
    errors = load_json(tmp_path / "planted.json")["errors"]
    assert [error["type"] for error in errors] == list(ERROR_TYPES)
    before, after = list_labels(data), list_labels(tmp_path / "data")
    files = [("train", error["file"]) for error in errors]
    assert sorted(label[:2] for label in before - after) == sorted(files[:3])
    assert sorted(label[:2] for label in after - before) == sorted(files[1:])
    with pytest.raises(UserError, match="--seed"):
        main([*arguments, "--seed", "1"])


def test_only_an_overlapping_suspect_near_the_top_counts():
    box, distant_box = [0, 0, 10, 10], [6, 0, 16, 10]
    errors = [{"file": name, "type": "missing", "boxes": [box]} for name in "ab"]
    rows = [("a", distant_box), ("c", box), ("b", box), ("c", box), ("a", box)]
    suspects = [{"file": f"/x/{name}", "type": "spurious", "box": box} for name, box in rows]
    assert match_suspects(errors, suspects) == [None, "spurious"]
    assert format_recall(errors, [None, "spurious"]).split()[-5:] == ["all", "2", "1", "0.50", "0"]
