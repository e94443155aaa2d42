import numpy as np
import pytest
from browser import MARKUP_CLASSES, MARKUP_NAME, PARAMETRIZE_LOADERS, assert_is_static, parse_page
from helpers import load_json, run_cli, write_coco
from samples import write
from stages import enable_slow_stages

from accurate_rcnn.report.sampling_points import _crop_tile


@pytest.fixture(scope="module")
def markup_report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    ground_truth = write_coco(directory / "data", 3, classes=MARKUP_CLASSES)
    ground_truth["images"][0]["file_name"] = name = f"{MARKUP_NAME}.png"
    (directory / "data/0.png").rename(directory / "data" / name)
    write(directory / "data/labels.json", ground_truth)
    write(
        directory / "results.json",
        [annotation | {"score": 0.8} for annotation in ground_truth["annotations"][1:]],
    )
    files = "--results", directory / "results.json", "--data", directory / "data"
    with enable_slow_stages():
        run_cli("evaluate", *files, "--output", directory / "out")
    return directory / "out/report.html"


@PARAMETRIZE_LOADERS
def test_names_are_escaped(markup_report, load_page, tmp_path):
    page = load_page(markup_report, tmp_path)
    assert_is_static(page, "Accurate R-CNN report")
    assert page.xpath("//table[@id='classes']/tbody/tr/th/text()") == MARKUP_CLASSES
    assert page.xpath("//*[@id='worst']//figcaption/text()")[0].startswith(MARKUP_NAME)
    assert page.xpath("//*[@id='advice']//li/@data-topic") == ["few_images"]


def test_a_runs_report_has_every_section_and_is_self_contained(trained):
    page = parse_page(trained / "report.html")
    assert page.xpath("//h2/text()")[:3] == ["What to do next", "Training", "AP per class"]
    assert len(page.xpath("//*[@id='sampling']//image")) == 4
    assert_is_static(page, "Accurate R-CNN report")
    scores = load_json(trained / "evaluation.json")
    assert page.xpath("//*[@class='card']/b/text()")[0] == f"{scores['bbox']['AP']:.1f}"
    object_counts = [
        int(text) for text in page.xpath("//table[@id='classes']/tbody/tr/td[1]/text()")
    ]
    rows = page.xpath("//table[@id='confusion']/tbody/tr")
    assert [sum(map(int, row.xpath("td/text()"))) for row in rows[:-1]] == object_counts


@pytest.mark.parametrize(("tile_size", "shape"), [(0, (50, 90)), (32, (32, 32)), (64, (50, 64))])
def test_a_sampling_tile_keeps_the_boxs_pixels(tile_size, shape):
    pixels = np.arange(50 * 90).reshape(50, 90, 1)
    tile, box = _crop_tile(pixels, np.array([75.0, 20, 88, 30]), tile_size)
    x1, y1, x2, y2 = box.astype(int)
    assert tile.shape[:2] == shape and np.array_equal(tile[y1:y2, x1:x2], pixels[20:30, 75:88])
