"""Both implementations against what YOLOv5, YOLOX and Ultralytics computed."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import to_reference_matches

import yoloref
from yoloref import PRESETS, AnchorFreeSpec, HeadSpec

FILES = sorted((Path(__file__).parents[1] / "fixtures/golden").glob("modern/*/*.npz"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda p: f"{p.parent.name}-{p.stem}")


def read_golden(path):
    """The file, the prefix of each branch's keys, and the arguments of the loss."""
    file, config = np.load(path), PRESETS[path.parent.name]
    strides, classes = file["strides"], file["num_classes"]
    branches = ["", "one_"] if "branch_weights" in file else [""]
    if "anchors" in file:
        spec = HeadSpec(file["anchors"], file["masks"], strides, classes, 2, "bounded")
    elif "use_l1" in file:
        spec = AnchorFreeSpec(strides, classes, "yolox")
    else:
        coding = "dfl" if file["reg_max"] > 1 else "distance"
        spec = AnchorFreeSpec(strides, classes, coding, branches=len(branches))
    arguments = {
        k: file[k].tolist() for k in ("label_smoothing", "use_l1", "branch_weights") if k in file
    }
    raw = get_head_arrays(file, branches, "raw")
    return file, branches, (raw, file["boxes"], file["labels"], spec, replace(config, **arguments))


def get_head_arrays(file, branches, key):
    return [file[f"{b}{key}_{h}"] for b in branches for h in range(len(file["strides"]))]


def flatten_heads(grids):
    return np.concatenate([g.reshape(len(g), -1, *g.shape[4:]) for g in grids], axis=1)


@pytest.fixture
def tolerance(impl):
    return 1e-5 if impl is yoloref else 1e-4


def test_no_golden_file_is_missing():
    assert len(FILES) == 37


@each_file
def test_assignment(impl, path, tolerance):
    file, branches, arguments = read_golden(path)
    image, slot, truth, target = to_reference_matches(impl.assign(*arguments))
    expected, targets = (
        flatten_heads(get_head_arrays(file, branches, key)) for key in ("assigned", "target")
    )
    actual, actual_targets = np.full(expected.shape, -1), np.zeros(expected.shape)
    for i, s, m, t in zip(image, slot, truth, target, strict=True):  # The last match counts.
        actual[i, s], actual_targets[i, s] = m, t
    assert (actual == expected).all()
    assert_allclose(actual_targets, targets, rtol=0, atol=tolerance * targets.max())
    if "pairs" in file:
        shapes = [grid.shape[1:4] for grid in arguments[0]]
        starts = np.cumsum([0, *map(np.prod, shapes)])
        pairs = [
            (i, starts[h] + np.ravel_multi_index(index, shapes[h]), m)
            for h, i, *index, m in file["pairs"].tolist()
        ]
        assert sorted(zip(image, slot, truth, strict=True)) == sorted(pairs)


@each_file
def test_terms_total_gradient_and_boxes(impl, path, tolerance):
    file, branches, (raw, boxes, labels, spec, config) = read_golden(path)
    terms, gradients = impl.loss_and_grad(raw, boxes, labels, spec, config)
    assert_allclose(terms.total.sum(), file["total"], rtol=tolerance)
    expected = flatten_heads(get_head_arrays(file, branches, "grad"))
    for part in spec.box, spec.objectness, spec.classes:  # Each beside its own largest.
        expected_values = expected[..., part]
        atol = tolerance * np.abs(expected_values).max(initial=0)
        assert_allclose(flatten_heads(gradients)[..., part], expected_values, rtol=0, atol=atol)
    decoded, expected_values = (
        flatten_heads(impl.decode(raw, spec))[..., :4],
        flatten_heads(get_head_arrays(file, branches, "decoded")),
    )
    largest = np.abs(expected_values).max(axis=-1, keepdims=True)
    assert_allclose(decoded / largest, expected_values / largest, rtol=0, atol=tolerance)

    factor = 1 if "use_l1" in file else len(boxes)
    for branch, branch_weights in zip(branches, np.eye(2), strict=False):
        if len(branches) > 1:
            terms = impl.loss(
                raw, boxes, labels, spec, replace(config, branch_weights=branch_weights)
            )
        for name, values in terms._asdict().items():
            expected_values = file.get(f"{branch}loss_{name}", 0)
            assert_allclose(values.sum() / factor, expected_values, rtol=tolerance, err_msg=name)
