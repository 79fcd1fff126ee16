"""Each box coder decodes what it encodes, and backpropagates correctly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from yoloref import AnchorFreeSpec, HeadSpec
from yoloref.layout import build_grid_layout

ANCHOR_ARGUMENTS = [(20, 30), (60, 40)], [[0], [1]], (8, 16), 1
SPECS = {
    "exp": HeadSpec(*ANCHOR_ARGUMENTS),
    "bounded": HeadSpec(*ANCHOR_ARGUMENTS, scale_x_y=2, size_decode="bounded"),
    "yolox": AnchorFreeSpec((8, 16), 1, "yolox"),
    "distance": AnchorFreeSpec((8, 16), 1, "distance"),
    "dfl": AnchorFreeSpec((8, 16), 1, "dfl", bins=8),
}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@each_spec
def test_can_decode_predicts_whether_encoding_round_trips(spec):
    slots, _, _ = build_grid_layout(spec.heads, 256, 256)
    rng = np.random.default_rng(0)
    center = rng.uniform(-1, 2, slots.corner.shape) * slots.stride
    size = np.exp(rng.uniform(np.log(4), np.log(300), center.shape))
    boxes = np.hstack([center - size / 2, center + size / 2])
    decoded = spec.coder.decode_corners(spec.coder.encode(boxes, slots), slots)
    round_trips = np.abs(decoded - np.tile(slots.corner, 2) - boxes).max(axis=1) < 1e-6
    assert round_trips.sum() > 50
    assert (spec.coder.can_decode(boxes, slots) == round_trips).all()


@each_spec
def test_backpropagation_matches_finite_differences(spec):
    slots, _, _ = build_grid_layout(spec.heads, 32, 32)
    rng = np.random.default_rng(0)
    t, direction = rng.standard_normal((2, len(slots.head), spec.coder.channel_count))
    weights = rng.standard_normal((2, len(t), 2))
    step = 1e-6
    lower, upper = (spec.coder.decode(t + s * direction, slots)[:2] for s in (-step, step))
    numeric = (weights * np.subtract(upper, lower)).sum(axis=(0, 2)) / (2 * step)
    analytic = (spec.coder.decode(t, slots)[2](*weights) * direction).sum(axis=1)
    assert_allclose(analytic, numeric, rtol=1e-5, atol=1e-6)
