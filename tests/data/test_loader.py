"""Training batches depend only on the seed and the batch index."""

from itertools import islice

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from yolotf.data import Dataset, Example, load_dataset
from yolotf.data.augmentation import Augmentation
from yolotf.data.images import map_in_order
from yolotf.data.loader import Loader, choose_canvas_size
from yolotf.data.shapes import generate_shapes

EXAMPLES = load_dataset(generate_shapes(10, 0, 0)).splits["train"]
NO_AUGMENTATION = Augmentation(0, 0, 0, 0, 0, 0)


def make_loader(**options):
    return Loader(EXAMPLES, (64, 96), 4, Augmentation(), **options)


def test_a_batch_is_a_function_of_seed_and_step():
    expected = [make_loader().load_batch(step) for step in range(3, 9)]
    for workers, cache in (1, 0), (5, 3 * 3 * 96**2), (2, 2**30):
        batches = map_in_order(make_loader(cache_bytes=cache).load_batch, range(3, 99), workers)
        for actual, batch in zip(islice(batches, 6), expected, strict=True):
            for a, b in zip(actual, batch, strict=True):
                assert_array_equal(a, b)
    assert not np.array_equal(make_loader(seed=1).load_batch(3).images, expected[0].images)


def test_each_epoch_contains_every_image_once_in_a_new_order():
    loader = Loader(EXAMPLES, (128, 160), 4, NO_AUGMENTATION)
    images = [image.tobytes() for step in range(5) for image in loader.load_batch(step).images]
    assert sorted(images[:10]) == sorted(images[10:]) == sorted(e.image.tobytes() for e in EXAMPLES)
    assert images[:10] != images[10:]


def test_the_cache_respects_its_limit():
    bounded = make_loader(cache_bytes=100_000)
    cached = [
        bounded.load_sample(i)
        for i in range(10)
        if bounded.load_sample(i) is bounded.load_sample(i)
    ]
    assert 0 < sum(sample.pixels.nbytes for sample in cached) <= 100_000


def test_every_box_is_kept_and_a_crowd_becomes_an_ignore_region():
    boxes = [(x, y, x + 3, y + 3) for x in range(0, 60, 3) for y in range(0, 60, 3)]
    example = Example(np.zeros((64, 64, 3), np.uint8), boxes, [0] * 400, crowd=[1] + [0] * 399)
    examples = load_dataset(Dataset(["dot"], {"train": [example]})).splits["train"]
    batch = Loader(examples, (64, 64), 1, NO_AUGMENTATION).load_batch(0)
    assert (batch.labels.shape, (batch.labels >= 0).sum()) == ((1, 512), 399)
    assert batch.ignore_boxes[0, :2].tolist() == [[0, 0, 3, 3], [0, 0, 0, 0]]


def test_ignore_regions_change_nothing_else_in_a_batch():
    region = np.array([[10.0, 20, 110, 100]])
    examples = [EXAMPLES[0]._replace(ignore_boxes=region), *EXAMPLES[1:]]
    loader = Loader(examples, (64, 96), 4, Augmentation())
    assert_allclose(loader.load_sample(0).ignore_boxes, region * 0.6, rtol=0.01)
    for index in range(3):
        *expected, no_regions = make_loader().load_batch(index)
        *actual, regions = loader.load_batch(index)
        assert all(map(np.array_equal, actual, expected))
        assert (no_regions, regions.shape, regions.dtype) == (None, (4, 16, 4), np.float32)


def test_stable_shapes_never_shrink():
    regions = np.tile([10.0, 20, 110, 100], (40, 1))
    examples = [EXAMPLES[0]._replace(ignore_boxes=regions), EXAMPLES[1]]
    loader = Loader(examples, (128, 160), 1, NO_AUGMENTATION, stable_shapes=True)
    counts = [loader.load_batch(index).ignore_boxes.shape[1] for index in range(6)]
    assert counts[1:] == [64] * 5


def test_deep_images_share_the_intensity_range():
    pixels = np.full((32, 32), 1500, np.uint16)
    pixels[:8] = 60000
    examples = load_dataset(Dataset(["a"], {"train": [Example(pixels)]})).splits["train"]
    batch = Loader(examples, (32, 32), 1, NO_AUGMENTATION, intensity_range=(1000, 2000)).load_batch(
        0
    )
    assert_allclose(batch.images[0, [0, 20], 0, 0], [255, 127.5], atol=1)


def test_the_canvas_is_shaped_like_the_data():
    wide = Example("", size=(480, 640))
    tall = Example("", size=(640, 480))
    assert choose_canvas_size([wide] * 20, 320, 32) == (256, 320)
    assert choose_canvas_size([wide, tall] * 10, 320, 32) == (320, 320)
