"""Augmentation and letterboxing move boxes and ignore regions together with the pixels."""

from types import SimpleNamespace

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from yolotf.data.augmentation import MIN_SIDE, MIN_VISIBLE, Augmentation, Sample, augment
from yolotf.data.geometry import PADDING_VALUE, letterbox
from yolotf.data.images import read_image

STRONG = Augmentation(
    flip=0.5,
    flip_vertical=0.5,
    scale=1.0,
    shift=0.4,
    color=0,
    mosaic=0.5,
    rotate=0.4,
    crop_on_box=0.4,
)


@st.composite
def red_box_samples(draw):
    """Generate a grey image with one red box."""
    height, width = draw(st.integers(24, 90)), draw(st.integers(24, 90))
    w, h = draw(st.integers(6, width)), draw(st.integers(6, height))
    x, y = draw(st.integers(0, width - w)), draw(st.integers(0, height - h))
    pixels = np.full((height, width, 3), PADDING_VALUE, np.uint8)
    pixels[y : y + h, x : x + w] = 255, 0, 0
    return Sample(pixels, np.array([[x, y, x + w, y + h]], float), np.array([3]))


def find_red_box(pixels):
    """Return the bounding box of the pixels that are mostly red, or None."""
    rows, cols = np.nonzero(pixels[..., 1] < PADDING_VALUE / 2)
    return np.array([cols.min(), rows.min(), cols.max() + 1, rows.max() + 1]) if len(rows) else None


@settings(max_examples=400)
@given(red_box_samples(), st.integers(0, 10**6))
def test_the_box_and_the_ignore_region_enclose_the_red_pixels(sample, seed):
    blank = Sample(np.full_like(sample.pixels, PADDING_VALUE), np.zeros((0, 4)), np.zeros(0, int))
    sample = sample._replace(ignore_boxes=sample.boxes)
    rng = np.random.default_rng(seed)
    pixels, boxes, labels, regions = augment(sample, lambda: blank, (64, 96), STRONG, rng)
    red_box = find_red_box(pixels)
    if red_box is not None:  # A region is kept however little of it is visible.
        assert ((regions - red_box) * (1, 1, -1, -1)).max() <= 0.55
    else:
        assert (regions[:, 2:] - regions[:, :2]).min(axis=1).max(initial=0) < 1.1
    if len(boxes):
        assert labels.tolist() == [3]
        assert_allclose(regions, boxes)
        assert_allclose(boxes[0], red_box, atol=0.55)  # A pixel is red if its centre is inside.
        assert (boxes[0, 2:] - boxes[0, :2]).min() >= MIN_SIDE
    elif red_box is not None:  # Only a heavily clipped box is dropped. The zoom is at most 2.
        sides = red_box[2:] - red_box[:2] - 1
        unclipped = 2 * (sample.boxes[0, 2:] - sample.boxes[0, :2])
        assert sides.min() < MIN_SIDE or sides.prod() < MIN_VISIBLE * unclipped.prod()


def test_a_heavily_clipped_box_is_dropped_but_not_such_a_region():
    boxes = np.array([(0, 10, 18, 30), (10, 10, 30, 30), (15, 10, 17, 30), (30, 30, 31, 31)], float)
    regions = np.vstack([boxes, (0, 0, 16, 32)])
    sample = Sample(np.zeros((32, 64, 3), np.uint8), boxes, np.arange(4), regions)
    # The window shows x from 16 to 48: a ninth of the first box, and one pixel of the third.
    centred = SimpleNamespace(random=lambda count=None: np.full(count or (), 0.5))
    result = augment(sample, None, (32, 32), Augmentation(0, 0, 0, 0, 0, 0), centred)
    assert result.labels.tolist() == [1, 3]
    assert result.ignore_boxes[:, 2].tolist() == [2, 14, 1, 15]


@given(red_box_samples(), st.integers(0, 10**6))
def test_colour_jitter_preserves_the_hue(sample, seed):
    augmentation = Augmentation(0, 0, 0, 0, color=0.3, mosaic=0)
    pixels, boxes, *_ = augment(
        sample, None, sample.pixels.shape[:2], augmentation, np.random.default_rng(seed)
    )
    red, green, blue = pixels[int(boxes[0, 1]), int(boxes[0, 0])].tolist()
    assert red > max(green, blue) + 60


@given(red_box_samples(), st.sampled_from([64, 96, 160]))
def test_letterbox_moves_boxes_with_the_pixels(sample, image_size):
    canvas, transform = letterbox(*read_image(sample.pixels, image_size), 32)
    assert max(canvas.shape) == image_size
    assert canvas.shape[0] % 32 == canvas.shape[1] % 32 == 0
    assert_allclose(transform.transform_boxes(sample.boxes)[0], find_red_box(canvas), atol=0.6)


@example(1571, 3775, 1280)
@given(st.integers(1, 1000), st.integers(1, 1000), st.sampled_from([320, 416, 1280]))
def test_letterbox_and_its_inverse_round_trip(height, width, image_size):
    pixels, size = read_image(np.zeros((height, width), np.uint8), image_size)
    _, transform = letterbox(pixels, size, 32)
    full_box = np.array([[0.0, 0, width, height]])
    moved = transform.transform_boxes(full_box)
    assert_allclose(moved[0, 2:] - moved[0, :2], pixels.shape[1::-1])
    assert_allclose(transform.inverse().transform_boxes(moved), full_box, atol=1e-9)
