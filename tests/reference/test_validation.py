"""Bad arguments are refused by name and index; good ones keep their precision."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import require_backend

import yoloref
import yolotf
from yolocheck.frameworks import FRAMEWORKS
from yoloref import PRESETS, HeadSpec, LossConfig

SPEC = HeadSpec([(8, 8), (20, 20)], [[1], [0]], [32, 16], 3)
RAW = [np.zeros((2, 1, 2, 1, 8)), np.zeros((2, 2, 4, 1, 8))]
BOXES, LABELS = np.tile([1.0, 2, 9, 12], (2, 3, 1)), np.zeros((2, 3), int)


def raises_value_error(text):
    return pytest.raises(ValueError, match=re.escape(text))


def replace_element(array, index, value):
    array = array.astype(np.result_type(array, value))
    array[index] = value
    return array


INVALID_GROUND_TRUTH = [
    (
        replace_element(BOXES, (1, 2, 0), np.nan),
        LABELS,
        "boxes[1, 2] = [nan, 2.0, 9.0, 12.0] is not finite",
    ),
    (
        replace_element(BOXES, (1, 1, 3), 0),
        LABELS,
        "boxes[1, 1] = [1.0, 2.0, 9.0, 0.0] is inverted",
    ),
    (replace_element(BOXES, (1, 1, 3), 1e20), LABELS, "beyond ±1e+18"),
    (BOXES, replace_element(LABELS, (1, 0), 3), "labels[1, 0] = 3 is not a class from 0 to 2"),
    (BOXES, replace_element(LABELS, (1, 1), -2), "labels[1, 1] = -2 is not a class"),
]


@pytest.mark.parametrize(
    ("boxes", "labels", "message"),
    [
        *INVALID_GROUND_TRUTH,
        (BOXES, replace_element(LABELS, (0, 1), 0.5), "labels[0, 1] = 0.5 is not an integer"),
        (BOXES[0], LABELS, "boxes must have shape (B, M, 4), got (3, 4)"),
        (BOXES, LABELS[:, :2], "labels must have shape (2, 3)"),
        ([[[1, 2, 3, 4]], []], LABELS, "boxes must be a rectangular array"),
    ],
)
def test_invalid_ground_truth(impl, boxes, labels, message):
    with raises_value_error(message):
        impl.loss(RAW, boxes, labels, SPEC)
    with raises_value_error(message):
        impl.encode(boxes, labels, SPEC, (32, 64))


@pytest.mark.parametrize(("boxes", "labels", "_"), INVALID_GROUND_TRUTH)
def test_in_a_graph_an_image_with_invalid_ground_truth_gives_nan(boxes, labels, _):
    framework = FRAMEWORKS[require_backend()]()
    run = framework.compile(lambda t: yolotf.loss(RAW, *t, SPEC).total, framework.compiled_modes[0])
    assert np.isnan(run([framework.tensor(boxes), framework.tensor(labels)])).tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (RAW[:1], "raw must hold 2 heads, got 1"),
        (RAW[::-1], "are the heads in the order of the strides?"),
        (
            [RAW[0], RAW[1][..., :7]],
            "raw[1] must have shape (B, rows, cols, 1, 8), got (2, 2, 4, 1, 7)",
        ),
        ([RAW[0], RAW[1][:1]], "raw[1] holds 1 images, raw[0] 2"),
        ([grid[:1] for grid in RAW], "boxes holds 2 images, but raw holds 1"),
    ],
)
def test_invalid_logits(impl, raw, message):
    with raises_value_error(message):
        impl.loss(raw, BOXES, LABELS, SPEC)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: m.iou([(0, 0, 1, 1)], [(0, 0, 1, 1), (2, 0, 1, 1)]),
            "b[1] = [2.0, 0.0, 1.0, 1.0] is inverted",
        ),
        (lambda m: m.iou([0, 0, 1, 1], []), "a must have shape (N, 4), got (4,)"),
        (lambda m: m.iou([], [], "siou"), "kind must be one of"),
        (lambda m: m.paired_iou([(0, 0, 1, 1)], []), "as many boxes, got 1 and 0"),
        (lambda m: m.convert([(0, 0, 1, 1)], "xyxy", "yxyx"), "target must be one of"),
        (
            lambda m: m.convert([(0, 0, 1, 1)], "rel_xyxy", "xyxy"),
            "image_size must be (height, width)",
        ),
        (
            lambda m: m.convert([(0, 0, -1, 1)], "xywh", "xyxy"),
            "boxes[0] = [0.0, 0.0, -1.0, 1.0] is inverted",
        ),
        (lambda m: m.convert([(0, 0, 1)], "xywh", "xyxy"), "boxes must have shape (..., 4)"),
        (
            lambda m: m.encode(BOXES, LABELS, SPEC, (48, 64)),
            "(48, 64) is not a multiple of the stride 32",
        ),
    ],
)
def test_invalid_arguments(impl, call, message):
    with raises_value_error(message):
        call(impl)


def test_boxes_of_any_rank_convert(impl):
    assert_allclose(impl.convert(BOXES, "xyxy", "cxcywh"), np.tile([5, 7, 8, 10], (2, 3, 1)))
    with raises_value_error("boxes[1, 1] = [1.0, 2.0, 9.0, 0.0] is inverted"):
        impl.convert(replace_element(BOXES, (1, 1, 3), 0), "xyxy", "xywh")


@pytest.mark.parametrize("unknown", [0, 1])
def test_in_a_graph_a_count_of_boxes_may_be_unknown(unknown):
    tf = pytest.importorskip("tensorflow")
    signature = [tf.TensorSpec((None if i == unknown else 3, 4)) for i in range(2)]
    assert_allclose(
        tf.function(lambda a, b: yolotf.paired_iou(a, b), signature)(*np.float32(BOXES)), [1, 1, 1]
    )


def test_no_boxes_convert_to_no_boxes(impl):
    assert impl.convert([], "xyxy", "xywh").shape == (0, 4)


@pytest.mark.parametrize(
    ("scores", "threshold", "message"),
    [
        ([np.nan], 0.5, "scores[0] = nan"),
        ([1, 2], 0.5, "scores must have shape (1,)"),
        ([1], 45, "iou_threshold"),
    ],
)
def test_invalid_nms_arguments(scores, threshold, message):
    with raises_value_error(message):
        yoloref.nms([(0, 0, 1, 1)], scores, threshold)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"anchors": [(8, 8), (0, 3)]}, "anchors[1] must be a positive (width, height)"),
        ({"anchors": [8, 8, 20, 20]}, "anchors[0] must be a sequence"),
        ({"masks": [[1], [2]]}, "masks[1][0] must be a number from 0 to 1"),
        ({"masks": [[1, 1], [0]]}, "masks[0] names an anchor twice"),
        ({"strides": [32]}, "strides has 1 entries for 2 masks"),
        ({"strides": [32, 7.5]}, "strides[1] must be a whole number"),
        ({"num_classes": 0}, "num_classes must be a number of at least 1"),
        ({"scale_x_y": 0.5}, "scale_x_y must be a number of at least 1"),
        ({"size_decode": "tanh"}, "size_decode must be"),
    ],
)
def test_invalid_specs(change, message):
    with raises_value_error(message):
        replace(SPEC, **change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"xy_loss": "l1"}, "xy_loss must be one of"),
        ({"obj_weight": -1}, "obj_weight must be a number of at least 0"),
        ({"ignore_threshold": 50}, "ignore_threshold must be a number from 0 to 1"),
        ({"focal_gamma": 2, "obj_loss": "squared"}, "scales a cross-entropy"),
        ({"focal_gamma": 0.5, "obj_target": "iou"}, "unbounded gradient"),
        ({"cls_loss": "normalized"}, "cannot predict two classes in one slot"),
        ({"iou_weight": 3}, "no term to weigh"),
        ({"label_smoothing": 1}, "every class the same target"),
        ({"head_weights": [0, 0]}, "nothing would be trained"),
        ({"head_weights": [1, 1, 1]}, "3 entries for 2 heads"),
        ({"neighbor_cells": True}, "needs scale_x_y >= 2"),
        ({"anchor_ratio": 5}, "its limit is 4 anchors"),
    ],
)
def test_inconsistent_configs_are_refused(impl, options, message):
    spec = replace(SPEC, size_decode="bounded")
    with raises_value_error(message):
        impl.loss(RAW, BOXES, LABELS, spec, LossConfig(**options))
    with raises_value_error(message):
        impl.encode(BOXES, LABELS, spec, (32, 64), LossConfig(**options))


@pytest.mark.parametrize(
    ("box", "cause"), [((60, 2, 80, 22), "centre is out of"), ((-40, 2, 60, 22), "size is out of")]
)
def test_perfect_logits_refuses_what_a_slot_cannot_decode(box, cause):
    spec = replace(SPEC, size_decode="bounded")
    with raises_value_error(cause):
        yoloref.perfect_logits(yoloref.encode([[box]], [[0]], spec, (32, 64)), spec)


def test_presets_cannot_be_changed():
    with pytest.raises(TypeError):
        PRESETS["darknet"] = LossConfig()
    with pytest.raises(AttributeError):
        PRESETS["darknet"].obj_weight = 2


@pytest.mark.parametrize(
    ("input_dtype", "result_dtype"),
    [("float32",) * 2, ("float64",) * 2, ("float16", "float64"), ("int32", "float64")],
)
def test_the_reference_keeps_float32_and_float64(input_dtype, result_dtype):
    raw, boxes = [grid.astype(input_dtype) for grid in RAW], BOXES.astype(input_dtype)
    terms, grads = yoloref.loss_and_grad(raw, boxes, LABELS, SPEC)
    results = [terms.total, *grads, *yoloref.decode(raw, SPEC), yoloref.iou(boxes[0], boxes[1])]
    results += [
        *yoloref.encode(boxes, LABELS, SPEC, (32, 64)),
        yoloref.convert(boxes, "xyxy", "xywh"),
    ]
    assert {str(result.dtype) for result in results} == {result_dtype}


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_production_computes_in_float32_under_any_policy(policy):
    require_backend()
    from yolotf.runtime.backend import keras, ops

    keras.config.set_dtype_policy(policy)
    try:
        raw = [ops.cast(grid + 1, policy.removeprefix("mixed_")) for grid in RAW]
        total = np.asarray(yolotf.loss(raw, BOXES, LABELS, SPEC).total)
    finally:
        keras.config.set_dtype_policy("float32")
    assert total.dtype == np.float32
    assert_allclose(total, yoloref.loss([g + 1 for g in RAW], BOXES, LABELS, SPEC).total, rtol=1e-6)
