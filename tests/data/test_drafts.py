"""Model-labelled images are trained on, but are never ground truth or background."""

import json
import shutil

import pytest
from helpers import load_json, run_cli, run_failing_cli, train_two_steps, write_coco
from PIL import Image
from samples import write

from accurate_rcnn.data.reading.dataset import read_dataset


@pytest.fixture(scope="module")
def original_draft(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("draft")
    write_coco(directory / "images", 10, seed=7)
    (directory / "images/labels.json").unlink()
    Image.new("RGB", (96, 64)).save(directory / "images/empty.png")
    run_cli("predict", trained, directory / "images", "--output", directory / "out", "--coco")
    return directory / "out"


@pytest.fixture
def draft(original_draft, tmp_path):
    return shutil.copytree(original_draft, tmp_path / "draft", symlinks=True)


def edit_draft(draft, edit_content):
    edit_content(content := load_json(draft / "labels.coco.json"))
    write(draft / "labels.coco.json", content)


def check_data(capsys, *paths):
    capsys.readouterr()
    run_cli("check", "--json", *(word for path in paths for word in ("--data", path)))
    return json.loads(capsys.readouterr().out)


def list_reviewed_ids(draft):
    return [x["image_id"] for x in read_dataset(draft).splits["train"] if "is_draft" not in x]


@pytest.mark.parametrize(
    "edit_content",
    [
        lambda content: content["annotations"][0].update(bbox=[2, 2, 90, 60]),
        lambda content: (x := content["annotations"][0]).update(category_id=3 - x["category_id"]),
        lambda content: content["annotations"][0].update(segmentation=[]),
        lambda content: content["annotations"].pop(0),
        lambda content: content["images"][0].pop("model_labelled"),
    ],
    ids=["box", "class", "mask", "deleted", "confirmed"],
)
def test_editing_an_image_removes_only_its_mark(draft, edit_content):
    edit_draft(draft, edit_content)
    assert list_reviewed_ids(draft) == [1]


def test_saving_a_draft_again_keeps_its_marks(draft):
    def renumber(content):
        content["annotations"].reverse()
        for annotation in content["annotations"]:
            annotation["id"] += 100
            annotation["category_id"] += 10
            annotation["bbox"] = [value + 1e-9 for value in annotation["bbox"]]
            del annotation["score"]
        for category in content["categories"]:
            category["id"] += 10

    edit_draft(draft, renumber)
    assert list_reviewed_ids(draft) == []


def test_a_draft_of_version_0_4_0_is_recognised_by_its_scores(draft):
    def remove_marks(content):
        content["info"]["description"] = "A model-labelled draft from Accurate R-CNN"
        for image in content["images"]:
            del image["model_labelled"]
        del content["annotations"][0]["score"]

    edit_draft(draft, remove_marks)
    assert list_reviewed_ids(draft) == [1]


def test_drafts_are_counted_apart_and_leave_validation_unchanged(data, draft, capsys):
    alone, merged = (check_data(capsys, data / "train", *paths) for paths in ([], [draft]))
    assert merged["splits"]["val"] == alone["splits"]["val"]
    train = merged["splits"]["train"]
    assert (train["images"], train["model_labelled_images"]) == (42, 10)
    assert train["images_without_objects"] == alone["splits"]["train"]["images_without_objects"]
    assert [x["kind"] for x in merged["problems"] if "empty" in x["file"]] == [
        "model-labelled image"
    ]
    assert check_data(capsys, draft, data / "train")["splits"]["val"] == alone["splits"]["val"]


def test_drafts_in_a_validation_directory_are_replaced_by_a_held_out_split(data, draft, capsys):
    shutil.copytree(data / "train", draft.parent / "set/train")
    shutil.copytree(draft / "draft_images", draft.parent / "set/val")
    shutil.copy(draft / "labels.coco.json", draft.parent / "set/val")
    summary = check_data(capsys, draft.parent / "set")
    assert summary["validation_held_out"] and summary["splits"]["val"]["images"] == 8
    assert summary["splits"]["val"]["model_labelled_images"] == 0


def test_only_reviewed_images_are_scored(trained, draft, tmp_path, capsys):
    arguments = "--data", draft, "--output", tmp_path / "out"
    assert "model-labelled" in run_failing_cli(capsys, "evaluate", trained, *arguments)
    assert "model-labelled" in run_failing_cli(capsys, "compare", trained, trained, *arguments)
    edit_draft(draft, lambda content: [x.pop("model_labelled") for x in content["images"][:3]])
    run_cli("evaluate", trained, *arguments)
    assert load_json(tmp_path / "out/evaluation.json")["images"] == 3
    run_cli("evaluate", "--results", draft / "predictions.json", *arguments)
    assert load_json(tmp_path / "out/evaluation.json")["images"] == 3


@pytest.mark.usefixtures("calibration")
def test_drafts_alone_train_without_validation(draft, tmp_path):
    train_two_steps(draft, tmp_path / "run")
    (summary,) = load_json(tmp_path / "run/check.json").values()
    assert summary["splits"]["train"]["model_labelled_images"] == 10
    assert (tmp_path / "run/model_final.pth").exists()
    assert not (tmp_path / "run/evaluation.json").exists()
