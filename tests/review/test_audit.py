import shutil

import pytest
from browser import MARKUP_CLASSES, MARKUP_NAME, PARAMETRIZE_LOADERS, assert_is_static
from helpers import load_json, run_cli, run_failing_cli, write_coco
from samples import write

from accurate_rcnn.checkpoint import amend_checkpoint
from benchmarks.audit import match_suspects, write_planted_copy


@pytest.fixture(scope="module")
def audited(data, trained, tiny_encoder, tmp_path_factory):
    """An audit with planted errors, markup in all names, and a class that the model lacks."""
    directory = tmp_path_factory.mktemp("audit")
    errors = write_planted_copy(data, directory / "planted", seed=1)
    images = (directory / "planted/train").rename(directory / MARKUP_NAME)
    labels = load_json(images / "labels.json")
    names = [*reversed(MARKUP_CLASSES), "unknown"]  # not in the model's order
    labels["categories"] = [{"id": key, "name": name} for key, name in enumerate(names, 1)]
    for annotation in labels["annotations"]:
        annotation["category_id"] = 3 - annotation["category_id"]
    labels["annotations"].append({"id": 0, "image_id": 4, "category_id": 3, "bbox": [5, 5, 30, 30]})
    write(images / "labels.json", labels)
    model = shutil.copy(trained / "model_final.pth", directory)
    amend_checkpoint(directory / "model_final.pth", class_names=MARKUP_CLASSES)
    run_cli("audit", model, "--data", images, "--output", directory / "out")
    return directory / "out", errors


def test_the_planted_errors_are_found(audited):
    directory, errors = audited
    suspects = load_json(directory / "suspects.json")
    assert all(list(suspect) == ["file", "type", "score", "box"] for suspect in suspects)
    assert suspects == sorted(suspects, key=lambda suspect: -suspect["score"])
    assert match_suspects(errors, suspects) == [error["type"] for error in errors]
    assert [5, 5, 35, 35] not in [suspect["box"] for suspect in suspects]


@PARAMETRIZE_LOADERS
def test_the_page_shows_the_suspects_with_names_as_text(audited, load_page, tmp_path):
    page, suspects = (
        load_page(audited[0] / "audit.html", tmp_path),
        load_json(audited[0] / "suspects.json"),
    )
    assert_is_static(page, "Accurate R-CNN audit")
    figures = page.xpath("//*[@id='suspects']/figure[.//image]")
    assert [figure.get("data-type") for figure in figures] == [x["type"] for x in suspects]
    assert page.xpath("//table[@id='classes']/tbody/tr/th/text()") == MARKUP_CLASSES[::-1]
    assert MARKUP_NAME in page.xpath("//p/text()")[0]
    assert page.xpath("//p[@role='alert']/text()")[0].endswith("unknown.")


def test_bad_input_is_refused(data, trained, tmp_path, capsys):
    write_coco(tmp_path / "other", 2, classes=["cat", "dog"])
    write_coco(tmp_path / "empty", 3, empty=[0, 1])
    write(tmp_path / "mine/suspects.json", "mine")
    for data_path, output_name, message in [
        (tmp_path / "other", "out", "share no name"),
        (tmp_path / "empty", "out", "fewer than 2 images with labels"),
        (data, "mine", "would be overwritten"),
    ]:
        arguments = "--data", data_path, "--output", tmp_path / output_name
        assert message in run_failing_cli(capsys, "audit", trained, *arguments)
    assert (tmp_path / "mine/suspects.json").read_text() == "mine"
