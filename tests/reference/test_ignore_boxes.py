"""An unmatched slot whose point lies inside an ignore box has no objectness or class loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import LATER_PRESETS, build_coco_spec, build_preset_spec, require_backend

import yoloref
import yolotf
from yoloref import PRESETS

IMAGE_SIZE = (64, 96)
BOXES = np.array([[(10, 10, 50, 44)], [(30, 5, 80, 60)]], float)
LABELS = np.array([[0], [2]])
# The first region covers part of a ground-truth box, and its edges pass through slots' points.
IGNORE_BOXES = np.array([[(20, 4, 92, 60), (0, 0, 0, 0)], [(4, 0, 4, 64), (0, 0, 0, 0)]], float)
each_preset = pytest.mark.parametrize("preset", ["default", "yolov5", "yolox", "yolo11", "yolo26"])


def build_arguments(preset):
    spec = build_preset_spec(preset) if preset in LATER_PRESETS else build_coco_spec()
    rng = np.random.default_rng(0)
    shapes = spec.grid_shapes(IMAGE_SIZE)
    raw = [rng.normal(spec.initial_logits, 0.5, (2, *shape)) for shape in shapes]
    return raw, BOXES, LABELS, spec, PRESETS[preset]


def flatten(grids):
    return np.concatenate([np.reshape(g, (2, -1, np.shape(g)[-1])) for g in grids], axis=1)


def get_expected_mask(arguments):
    """(B, S): the unmatched slots inside the first region, computed slot by slot."""
    spec = arguments[3]
    inside = [
        20 < (col + 0.5) * head.stride < 92 and 4 < (row + 0.5) * head.stride < 60
        for head, shape in zip(spec.heads, spec.grid_shapes(IMAGE_SIZE), strict=True)
        for row, col, _ in np.ndindex(shape[:3])
    ]
    mask = np.array([inside, [False] * len(inside)])
    matches = yoloref.assign(*arguments)
    assert mask[matches.image, matches.slot].any()
    mask[matches.image, matches.slot] = False
    return mask


@each_preset
def test_only_unmatched_slots_inside_a_region_lose_their_gradient(impl, preset):
    arguments = build_arguments(preset)
    mask = get_expected_mask(arguments)
    plain = flatten(impl.loss_and_grad(*arguments)[1])
    masked = flatten(impl.loss_and_grad(*arguments, ignore_boxes=IGNORE_BOXES)[1])
    assert plain[mask].any()
    assert not masked[mask].any()
    assert_array_equal(masked[~mask], plain[~mask])


@each_preset
def test_the_loss_equals_that_of_certain_background_inside_a_region(impl, preset):
    raw, boxes, labels, spec, config = arguments = build_arguments(preset)
    logits = flatten(raw)
    logits[get_expected_mask(arguments), spec.box.stop :] = -100
    grids = np.split(logits, np.cumsum([grid[0, ..., 0].size for grid in raw])[:-1], axis=1)
    background = [part.reshape(grid.shape) for part, grid in zip(grids, raw, strict=True)]
    expected = yoloref.loss(background, boxes, labels, spec, config, yoloref.assign(*arguments))
    assert_allclose(impl.loss(*arguments, ignore_boxes=IGNORE_BOXES), expected, rtol=1e-5)


def test_no_regions_change_nothing(impl):
    arguments = build_arguments("yolo11")
    terms = impl.loss(*arguments, ignore_boxes=np.zeros((2, 0, 4)))
    assert_array_equal(terms, impl.loss(*arguments))


@pytest.mark.parametrize(
    ("ignore_boxes", "message"),
    [
        (np.zeros((2, 4)), r"ignore_boxes must have shape \(2, K, 4\)"),
        (np.zeros((1, 1, 4)), r"ignore_boxes must have shape \(2, K, 4\)"),
        ([[(0, 0, 1, 1)], [(9, 0, 1, 1)]], r"ignore_boxes\[1, 0\].* is inverted"),
        ([[(0, 0, np.nan, 1)], [(0, 0, 1, 1)]], r"ignore_boxes\[0, 0\].* is not finite"),
    ],
)
def test_invalid_regions_are_refused(impl, ignore_boxes, message):
    with pytest.raises(ValueError, match=message):
        impl.loss(*build_arguments("default"), ignore_boxes=ignore_boxes)


def test_a_compiled_loss_takes_regions_and_gives_nan_for_an_invalid_one():
    if require_backend() != "tensorflow":
        pytest.skip("needs TensorFlow")
    import tensorflow as tf

    arguments = build_arguments("default")
    compiled = tf.function(
        lambda regions: yolotf.loss(*arguments, ignore_boxes=regions).total, jit_compile=True
    )
    invalid = IGNORE_BOXES.copy()
    invalid[1, 0, 2] = np.nan
    expected = yoloref.loss(*arguments, ignore_boxes=IGNORE_BOXES).total
    assert_allclose(compiled(tf.constant(invalid)), [expected[0], np.nan], rtol=1e-5)
