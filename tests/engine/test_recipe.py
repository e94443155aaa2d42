import pytest

from accurate_rcnn.config import find_config, load_config, resolve_config
from accurate_rcnn.data.records import Split
from accurate_rcnn.engine.recipe import build_recipe_layers

R18 = "finetune/accurate_rcnn_R_18_FPN"
TRUNK = "finetune/accurate_rcnn_R_18_trunk_FPN"


def fit_config(
    *overrides,
    name=R18,
    images=200,
    size=(640, 480),
    side=100,
    objects=3,
    epochs=None,
    ranks=1,
    boxes=None,
):
    annotations = [{"bbox": x, "category_id": 0} for x in boxes or [[0, 0, side, side]] * objects]
    records = [{"width": size[0], "height": size[1], "annotations": annotations}] * images
    split = Split("train", records, ["object"], {})
    layers = build_recipe_layers(load_config(name), lambda: split, epochs, ranks)
    return resolve_config(load_config(name, ["MODEL.DEVICE", "cpu", *overrides]), layers)


def test_the_schedule_is_in_epochs():
    assert [fit_config(images=n).SOLVER.MAX_ITER for n in (8, 200, 4000)] == [
        100 * 2,
        20 * 50,
        12 * 1000,
    ]
    solver = fit_config(epochs=2).SOLVER
    assert (solver.MAX_ITER, solver.WARMUP_ITERS) == (100, 10)
    assert fit_config(name="COCO-Detection/accurate_rcnn_R_50_FPN_1x", epochs=12).SOLVER.STEPS == (
        400,
        550,
    )


@pytest.mark.parametrize(
    ("options", "overrides", "epoch_count", "variant_count"),
    [
        ({"images": 200}, [], 30, 8),
        ({"images": 200, "epochs": 3}, [], 3, 2),
        ({"images": 200}, ["SOLVER.MAX_MINUTES", 5], 1000, 8),
        ({"images": 200}, ["INPUT.VARIANT_COUNT", 0], 20, 0),
        ({"images": 4000}, [], 18, 2),  # 1.6 MB each, so 16 GiB hold 10,500
        ({"images": 6000}, [], 12, 0),
    ],
)
def test_augmentations_repeat_only_as_far_as_the_cache_holds_them(
    options, overrides, epoch_count, variant_count
):
    cfg = fit_config(*overrides, name=TRUNK, **options)
    assert epoch_count * options["images"] // 4 == cfg.SOLVER.MAX_ITER
    assert variant_count == cfg.INPUT.VARIANT_COUNT


@pytest.mark.parametrize(
    ("options", "overrides", "short_side", "epoch_count"),
    [
        ({}, [], 640, 54),  # from 150 epochs at 384
        ({"side": 70}, [], 384, 104),  # the objects reach 36 pixels
        ({"size": (448, 448), "side": 28}, [], 448, 77),  # the images' own size
        ({"side": 200}, [], 320, 150),
        ({"images": 200}, [], 384, 30),
        ({"epochs": 150}, [], 384, 150),
        ({}, ["SOLVER.MAX_ITER", 1500], 384, 150),
        ({}, ["SOLVER.MAX_MINUTES", 5], 384, 1000),
        ({}, ["INPUT.MIN_SIZE_TRAIN", 384], 384, 150),
        ({"name": R18}, [], 384, 100),
    ],
)
def test_few_images_with_small_objects_exchange_epochs_for_resolution(
    options, overrides, short_side, epoch_count
):
    options = {"name": TRUNK, "images": 40, "size": (1000, 750), "side": 39} | options
    cfg = fit_config(*overrides, **options)
    assert short_side == cfg.INPUT.MIN_SIZE_TEST <= max(cfg.INPUT.MIN_SIZE_TRAIN)
    assert epoch_count * options["images"] // 4 == cfg.SOLVER.MAX_ITER


def test_the_rate_follows_the_batch():
    assert fit_config("SOLVER.IMS_PER_BATCH", 16).SOLVER.BASE_LR == pytest.approx(
        2 * fit_config().SOLVER.BASE_LR
    )
    assert fit_config(
        name="COCO-Detection/accurate_rcnn_R_50_FPN_1x"
    ).SOLVER.BASE_LR == pytest.approx(0.005)
    assert fit_config(ranks=3).SOLVER.IMS_PER_BATCH == 6


def test_the_image_size_follows_the_objects():
    assert fit_config().INPUT.MIN_SIZE_TEST == 320
    assert fit_config(size=(200, 160), side=40).INPUT.MIN_SIZE_TEST == 160
    small = fit_config("INPUT.TILE_SIZE", 0, size=(1600, 1200), side=20)
    assert small.INPUT.MIN_SIZE_TEST == 640 and small.MODEL.ANCHOR_GENERATOR.SIZES[0] == [11]
    assert fit_config("INPUT.MIN_SIZE_TRAIN", 512).INPUT.MIN_SIZE_TEST == 512


def test_retinanets_anchors_and_candidates_follow_the_objects():
    name = "one_stage/retinanet_R_18_FPN_finetune"
    model = fit_config("INPUT.TILE_SIZE", 0, name=name, size=(320, 240), side=6, objects=300).MODEL
    assert model.ANCHOR_GENERATOR.SIZES[::4] == [[12, 15, 19], [384, 484, 610]]
    assert model.RETINANET.TOPK_CANDIDATES_TEST >= 3000


def test_tiles_are_chosen_for_objects_that_would_shrink_below_16_pixels():
    assert fit_config(size=(1600, 1200), side=32).INPUT.TILE_SIZE == 0
    assert fit_config(size=(320, 240), side=6).INPUT.TILE_SIZE == 0  # they do not shrink
    cfg = fit_config(size=(4000, 3000), side=40)
    assert (cfg.INPUT.TILE_SIZE, cfg.INPUT.MIN_SIZE_TEST) == (640, 320)
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES[0] == [24]
    assert (
        fit_config("INPUT.MIN_SIZE_TRAIN", 512, size=(4000, 3000), side=40).INPUT.TILE_SIZE == 1024
    )


def test_epochs_and_crowding_count_tiles():
    corners = [(x, y) for x in range(0, 1280, 80) for y in range(0, 640, 80)]
    boxes = [[x, y, x + 20, y + 20] for x, y in corners]
    options = {"size": (2560, 1280), "boxes": boxes, "images": 100, "epochs": 2}
    tiled, whole = fit_config(**options), fit_config("INPUT.TILE_SIZE", 0, **options)
    assert (tiled.SOLVER.MAX_ITER, whole.SOLVER.MAX_ITER) == (2 * 8 * 25, 2 * 25)
    assert (tiled.TEST.DETECTIONS_PER_IMAGE, whole.TEST.DETECTIONS_PER_IMAGE) == (100, 200)


def test_crowded_images_get_more_detections_and_proposals():
    cfg = fit_config(objects=300)
    assert (cfg.TEST.DETECTIONS_PER_IMAGE, cfg.MODEL.RPN.POST_NMS_TOPK_TEST) == (500, 2000)


def test_explicit_keys_are_kept(tmp_path):
    (tmp_path / "own.yaml").write_text(f"_BASE_: {find_config(R18)}\nSOLVER:\n  MAX_ITER: 70\n")
    solver = fit_config(
        "SOLVER.BASE_LR", 0.5, "SOLVER.IMS_PER_BATCH", 16, name=tmp_path / "own.yaml"
    ).SOLVER
    assert (solver.MAX_ITER, solver.BASE_LR, solver.WARMUP_ITERS) == (70, 0.5, 7)
