"""The right value for each fault seen in public geometry, codec, loss and NMS code.

Unless a test says otherwise: 416×416, the COCO anchors, zero logits, the `darknet` preset.
"""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import V3_PRESETS, assert_twins_agree, build_coco_spec, load_subjects, require_backend

import yoloref
from yolocheck.examples import Case
from yoloref import PRESETS, HeadSpec

DARKNET, SPEC, SIZE = PRESETS["darknet"], build_coco_spec(), (416, 416)
SLOT = (0, 6, 6, 0)  # In head 0: where a 116×90 box at (200, 200) goes.


def make_box(x, y, w=116, h=90):
    return x - w / 2, y - h / 2, x + w / 2, y + h / 2


def make_zero_logits(batch=1, spec=SPEC, size=SIZE):
    return [np.zeros((batch, *shape), np.float32) for shape in spec.grid_shapes(size)]


def list_assigned_slots(impl, boxes, labels=None):
    """(head, row, col, anchor) of the assigned slots."""
    y_true = impl.encode([boxes], [labels or [0] * len(boxes)], SPEC, SIZE, DARKNET)
    return [(h, *s) for h, y in enumerate(y_true) for s in np.argwhere(y[0, ..., 4]).tolist()]


def compute_single_box_loss(impl, raw, config=DARKNET, spec=SPEC):
    return impl.loss_and_grad(raw, [[make_box(200, 200)]], [[0]], spec, config)


class TestGeometry:
    @pytest.mark.parametrize(
        ("a", "b", "kind", "value"),
        [
            pytest.param((0, 0, 1, 1), (2, 2, 3, 3), "iou", 0, id="intersection is clamped"),
            pytest.param((0, 0, 2, 2), (1, 1, 3, 3), "iou", 1 / 7, id="far corner, and no +1"),
            pytest.param((0, 0, 4, 4), (1, 1, 3, 3), "iou", 0.25, id="each box has its own size"),
            pytest.param((1, 1, 1, 1), (1, 1, 1, 1), "iou", 0, id="no 0/0"),
            pytest.param(
                (0, 0, 1 / 416, 1 / 416), (0, 0, 1 / 416, 1 / 416), "iou", 1, id="no epsilon"
            ),
            pytest.param((0, 0, 2, 2), (1, 1, 3, 3), "giou", -0.079365, id="GIoU's hull"),
            pytest.param((0, 1, 4, 3), (1, 0, 3, 4), "ciou", 0.299582, id="CIoU's penalty"),
            pytest.param((1, 2, 4, 8), (1, 2, 4, 8), "ciou", 1, id="CIoU's alpha"),
            pytest.param((1, 1, 1, 1), (0, 0, 2, 2), "ciou", -0.05, id="a point has angle 0"),
        ],
    )
    def test_scores(self, impl, a, b, kind, value):
        assert_allclose(impl.iou([a], [b], kind), [[value]], atol=1e-6)
        assert_allclose(impl.paired_iou([a], [b], kind), [value], atol=1e-6)

    @pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
    def test_two_points_have_a_finite_gradient(self, kind):
        subject, points = load_subjects("yolotf")[kind], [np.ones((1, 4), np.float32)] * 2
        assert np.isfinite(subject.framework.gradient(lambda t: subject.function(*t), points)).all()

    def test_unequal_counts(self, impl):
        assert impl.iou([(0, 0, 1, 1)] * 2, [(0, 0, 2, 2)] * 3).shape == (2, 3)
        assert impl.iou([], [(0, 0, 2, 2)] * 3).shape == (0, 3)

    def test_float16_areas(self, impl):
        large = np.array([(0, 0, 300, 300)], np.float16)
        assert impl.iou(large, large) == 1

    def test_x_scales_by_width(self, impl):
        pixels = impl.convert([(0.5, 0.5, 0.5, 0.5)], "rel_cxcywh", "xyxy", (100, 200))
        assert_array_equal(pixels, [(50, 25, 150, 75)])


class TestCodec:
    def test_x_comes_from_cols(self, impl):
        spec = HeadSpec([(8, 8)], [[0]], [32], 1)
        x1, y1, x2, y2 = impl.decode(make_zero_logits(1, spec, (64, 128)), spec)[0][0, 0, 3, 0, :4]
        assert ((x1 + x2) / 2 / 128, (y1 + y2) / 2 / 64) == (0.875, 0.25)

    def test_anchors_are_pixels_at_any_size(self, impl):
        corners = impl.decode(make_zero_logits(size=(608, 608)), SPEC)[0][SLOT]
        assert_array_equal(corners[2:4] - corners[:2], (116, 90))

    @pytest.mark.parametrize(
        ("size", "anchor"), [((10, 13), 0), ((62, 45), 4), ((373, 326), 8), ((116, 90), 6)]
    )
    def test_a_box_is_assigned_the_anchor_of_its_shape(self, impl, size, anchor):
        ((head, _, _, index),) = list_assigned_slots(impl, [make_box(200, 200, *size)])
        assert SPEC.masks[head][index] == anchor

    def test_centres_keep_their_fractions(self, impl):
        y_true = impl.encode([[make_box(105.5, 106.5)]], [[0]], SPEC, SIZE)
        assert_array_equal(y_true[0][0, 3, 3, 0, :4], make_box(105.5, 106.5))

    @pytest.mark.parametrize(("x", "col"), [(64, 2), (160, 5), (416, 12), (-1, 0), (63.99, 1)])
    def test_borders_and_edges(self, impl, x, col):
        assert list_assigned_slots(impl, [make_box(x, 200)]) == [(0, 6, col, 0)]

    def test_padding_and_zeros_do_not_end_the_list(self, impl):
        rows = [(0, 0, 0, 0), (0, 0, 116, 90), make_box(200, 200)]
        assert list_assigned_slots(impl, rows, [-1, 0, 0]) == [(0, 1, 1, 0), (0, 6, 6, 0)]

    def test_no_cap_on_boxes(self, impl):
        rows = [make_box(16 + 32 * (i % 13), 16 + 32 * (i // 13)) for i in range(101)]
        assert len(list_assigned_slots(impl, rows)) == 101

    def test_a_shared_slot_has_one_target(self, impl):
        y_true = impl.encode(
            [[make_box(200, 200), make_box(205, 205, 120, 92)]], [[0, 2]], SPEC, SIZE
        )
        assert sum(y[..., 4].sum() for y in y_true) == 1
        assert_array_equal(y_true[0][SLOT], (*make_box(205, 205, 120, 92), 1, 1, 0, 1))


class TestLoss:
    def test_the_ignore_mask_stays_in_its_image(self, impl):
        terms = impl.loss(
            make_zero_logits(2), [[make_box(208, 208)]] * 2, [[0], [-1]], SPEC, DARKNET
        )
        assert_allclose(terms.total[1], 10647 * math.log(2), rtol=1e-6)

    def test_the_ignore_mask_leaves_positives_and_other_cells_unchanged(self, impl):
        _, grads = impl.loss_and_grad(
            make_zero_logits(), [[make_box(80, 80), make_box(336, 336)]], [[0, 0]], SPEC, DARKNET
        )
        assert_allclose(grads[0][0, [2, 10, 6], [2, 10, 6], 0, 4], (-0.5, -0.5, 0.5))

    def test_background_has_only_an_objectness_loss(self, impl):
        raw = make_zero_logits()
        before, _ = compute_single_box_loss(impl, raw)
        raw[0][0, 1, 1, 0, 0] = 3
        after, grads = compute_single_box_loss(impl, raw)
        assert_array_equal(after, before)
        assert_array_equal(grads[0][0, 1, 1, 0], (0, 0, 0, 0, 0.5, 0, 0, 0))

    def test_an_empty_image(self, impl):
        terms = impl.loss(
            make_zero_logits(), np.zeros((1, 0, 4)), np.zeros((1, 0), int), SPEC, DARKNET
        )
        assert_allclose(terms.total, [7379.94], rtol=1e-6)

    @pytest.mark.parametrize(
        ("channel", "logit", "gradient"),
        [
            pytest.param(4, -20, -1, id="no clipped probability"),
            pytest.param(2, 25, (2 - 116 * 90 / 416**2) * 25, id="no clipped size"),
            pytest.param(2, 1000, (2 - 116 * 90 / 416**2) * 1000, id="none past the cap"),
            pytest.param(4, math.log(0.76 / 0.24), -0.24, id="no dead zone"),
        ],
    )
    def test_the_gradient_does_not_vanish(self, impl, channel, logit, gradient):
        raw = make_zero_logits()
        raw[0][SLOT][channel] = logit
        assert_allclose(
            compute_single_box_loss(impl, raw)[1][0][SLOT][channel], gradient, rtol=1e-6
        )

    @pytest.mark.parametrize("preset", V3_PRESETS)
    @pytest.mark.parametrize("logit", [89, 1000])
    def test_exp_does_not_overflow(self, impl, preset, logit):
        raw = make_zero_logits()
        raw[0][0, [0, 6], [0, 6], 0, 2] = logit
        terms, grads = compute_single_box_loss(impl, raw, PRESETS[preset])
        assert np.isfinite(terms.total).all()
        assert all(np.isfinite(grad).all() for grad in grads)
        assert grads[0][SLOT][2] > 0

    @pytest.mark.parametrize("preset", ["darknet", "yolov1"])
    def test_a_box_of_zero_height_is_padding(self, impl, preset):
        flat, none = (
            impl.loss(
                make_zero_logits(), [[make_box(200, 200, 50, 0)]], [[label]], SPEC, PRESETS[preset]
            )
            for label in (0, -1)
        )
        assert_array_equal(flat, none)

    def test_one_class(self, impl):
        spec = build_coco_spec(1)
        assert_allclose(
            compute_single_box_loss(impl, make_zero_logits(spec=spec), spec=spec)[1][0][SLOT][5],
            -0.5,
        )

    @pytest.mark.parametrize("mode", [None, "tf.function", "XLA"])
    def test_eager_graph_and_xla_agree_when_saturated(self, mode):
        if require_backend() != "tensorflow":
            pytest.skip("needs TensorFlow")
        rows = [(*make_box(16 + 32 * i, 48, 30 + 20 * i, 60), i % 3) for i in range(4)]
        config = replace(DARKNET, iou_loss="giou")
        assert_twins_agree(Case(SPEC, (96, 128), [rows], config, "saturated").inputs(), mode)


class TestNms:
    def test_classes_do_not_suppress_each_other(self):
        assert yoloref.nms([(0, 0, 9, 9)] * 2, [0.9, 0.8], 0.5, [0, 1]).tolist() == [0, 1]

    @pytest.mark.parametrize("dtype", [np.float16, np.float32])
    @pytest.mark.parametrize("label", [0, 79])
    def test_class_79_is_as_class_0(self, label, dtype):
        boxes = np.array([(0, 0, 10, 10), (1, 0, 11, 10), (8, 0, 18, 10)], dtype) / 512
        assert yoloref.nms(boxes, [0.9, 0.8, 0.7], 0.5, [label] * 3).tolist() == [0, 2]

    def test_a_suppressed_box_suppresses_nothing(self):
        chain = [(0, 0, 10, 10), (4, 0, 14, 10), (8, 0, 18, 10)]
        assert yoloref.nms(chain, [0.9, 0.8, 0.7], 0.3).tolist() == [0, 2]
