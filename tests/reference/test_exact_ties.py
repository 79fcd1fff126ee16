"""Which side of an exact tie each rule takes. The laws set ties aside, so they are pinned here."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import yoloref
from yoloref import HeadSpec, LossConfig


def list_assigned_slots(impl, box, spec, **options):
    (grid,) = impl.encode([[box]], [[0]], spec, (96, 96), LossConfig(**options))
    return np.argwhere(grid[0, ..., 4]).tolist()


def test_of_equal_anchors_the_first_wins(impl):
    spec = HeadSpec([(2, 2), (10, 20), (20, 10)], [[2, 1, 0]], [32], 1)
    assert list_assigned_slots(impl, (4, 4, 20, 20), spec) == [[0, 0, 1]]


@pytest.mark.parametrize("other", [(32, 16), (16, 32), (8, 16), (16, 8)])
def test_an_anchor_on_its_threshold_is_not_assigned(impl, other):
    spec, box = HeadSpec([(16, 16), other], [[0, 1]], [32], 1), (4, 4, 20, 20)
    for at_threshold, beyond_threshold in (
        ({"anchor_iou": 0.5}, {"anchor_iou": 0.49}),
        ({"anchor_ratio": 2}, {"anchor_ratio": 2.01}),
    ):
        assert list_assigned_slots(impl, box, spec, **at_threshold) == [[0, 0, 0]]
        assert list_assigned_slots(impl, box, spec, **beyond_threshold) == [[0, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("center", "cells"),
    [
        ((48, 48), [(1, 1)]),
        ((47, 49), [(1, 0), (1, 1), (2, 1)]),
        ((5, 90), [(2, 0)]),
        ((96, 0), [(0, 2)]),
    ],
)
def test_neighbours_are_the_nearer_cells_inside_the_grid(impl, center, cells):
    spec, (x, y) = HeadSpec([(8, 8)], [[0]], [32], 1, scale_x_y=2), center
    actual = list_assigned_slots(impl, (x - 4, y - 4, x + 4, y + 4), spec, neighbor_cells=True)
    assert actual == [[*cell, 0] for cell in cells]


@pytest.mark.parametrize(("threshold", "background_count"), [(0.5, 1), (0.49, 0)])
def test_an_iou_on_the_ignore_threshold_is_not_ignored(impl, threshold, background_count):
    spec = HeadSpec([(16, 16), (32, 16)], [[0, 1]], [32], 1)
    config = LossConfig(ignore_threshold=threshold)
    terms = impl.loss([np.zeros((1, 1, 1, 2, 6))], [[(8, 8, 24, 24)]], [[0]], spec, config)
    assert_allclose(terms.noobj, [background_count * math.log(2)], rtol=1e-6)


@pytest.mark.parametrize("flat", [(5, 5, 5, 20), (5, 5, 20, 5)])
def test_a_box_with_no_area_is_not_assigned(impl, flat):
    assert list_assigned_slots(impl, flat, HeadSpec([(8, 8)], [[0]], [32], 1)) == []


def test_a_box_of_twice_the_image_has_no_negative_loss(impl):
    spec = HeadSpec([(8, 8)], [[0]], [32], 1)
    terms = impl.loss([np.zeros((1, 1, 1, 1, 6))], [[(-20, -20, 50, 50)]], [[0]], spec)
    assert terms.xy == terms.wh == 0


def test_nms_keeps_an_iou_on_the_threshold_and_the_earlier_of_equal_scores():
    assert yoloref.nms([(0, 0, 4, 4), (0, 0, 4, 2)], [1, 1], 0.5).tolist() == [0, 1]
    assert yoloref.nms([(0, 0, 4, 4), (0, 0, 4, 3)], [1, 1], 0.5).tolist() == [0]


@pytest.mark.parametrize("thin", [(5, 5, 5.25, 20), (5, 5, 20, 5.25)])
def test_the_thinnest_box_is_assigned(impl, thin):
    assert list_assigned_slots(impl, thin, HeadSpec([(8, 8)], [[0]], [32], 1)) == [[0, 0, 0]]


@pytest.mark.parametrize(("x", "col"), [(0.5, 0), (1, 1), (2.0**40, 95), (-(2.0**40), 0)])
def test_cells_of_one_pixel_and_centres_far_outside(impl, x, col):
    half = max(abs(x) / 2, 1)
    assert list_assigned_slots(
        impl, (x - half, 2, x + half, 7), HeadSpec([(8, 8)], [[0]], [1], 1)
    ) == [[4, col, 0]]
