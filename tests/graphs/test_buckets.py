import numpy as np
import pytest

from accurate_rcnn.runtime.graphs.buckets import Bucket, BucketList

# The aspect ratios of photographs, and how common each is.
RATIOS = {1.0: 0.05, 1.25: 0.06, 4 / 3: 0.4, 1.5: 0.36, 1.6: 0.04, 16 / 9: 0.06, 2.2: 0.02, 3: 0.01}


def draw_shapes(seed, batch_size, short_sides):
    random = np.random.default_rng(seed)
    for _ in range(2000):
        ratios = random.choice(list(RATIOS), batch_size, p=list(RATIOS.values()))
        short = np.minimum(random.choice(short_sides, batch_size), 1333 / ratios)
        sides = [int(-(-side.max() // 32) * 32) for side in (short, short * ratios)]
        yield Bucket(batch_size, *(sides if random.random() < 0.75 else sides[::-1]), 16)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("short_sides", [[800], range(640, 801)])
def test_twelve_buckets_hold_photographs_with_little_margin(seed, batch_size, short_sides):
    buckets, shapes = BucketList(12), list(draw_shapes(seed, batch_size, short_sides))
    pairs = [(bucket, shape) for shape in shapes if (bucket := buckets.select(shape))]
    assert len({bucket for bucket, _ in pairs}) <= 12 and len(pairs) > 0.98 * len(shapes)
    assert all(own >= size for pair in pairs for own, size in zip(*pair))
    padded, exact = (sum(shape.pixel_count for shape in side) for side in zip(*pairs))
    assert padded < 1.15 * exact


def test_only_inference_may_have_spare_images():
    training, inference = BucketList(1), BucketList(1)
    training.select(Bucket(4, 64, 64, 1))
    assert training.select(Bucket(3, 64, 64, 1)) is None
    assert inference.select(Bucket(3, 64, 64, 0)) == Bucket(4, 64, 64, 0)
