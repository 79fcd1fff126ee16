"""The IoU family and NMS against torchvision, and what the checker makes of it: `tox -e torch`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torchvision import ops

import yolocheck
import yoloref
from yolocheck.causes import Cause

PEERS = {
    "iou": ops.box_iou,
    "giou": ops.generalized_box_iou,
    "diou": ops.distance_box_iou,
    "ciou": ops.complete_box_iou,
}


@st.composite
def boxes(draw):
    rng, count = np.random.default_rng(draw(st.integers(0, 10**6))), draw(st.integers(0, 200))
    corner = rng.uniform(0, draw(st.sampled_from([20, 600])), (count, 2))
    return np.concatenate([corner, corner + np.exp(rng.uniform(0, 5, (count, 2)))], axis=1)


@pytest.mark.parametrize("kind", PEERS)
@given(a=boxes(), b=boxes())
def test_iou_family(kind, a, b):
    # Its DIoU and CIoU add 1e-7 to a denominator.
    want = PEERS[kind](torch.tensor(a), torch.tensor(b))
    assert_allclose(yoloref.iou(a, b, kind), want, atol=1e-6 if kind in ("diou", "ciou") else 1e-12)


@given(boxes(), st.floats(0.05, 0.95), st.integers(1, 5))
def test_nms(corners, threshold, classes):
    rng = np.random.default_rng(0)
    scores, labels = rng.random(len(corners)), rng.integers(classes, size=len(corners))
    tensors = torch.tensor(corners), torch.tensor(scores)
    assert yoloref.nms(corners, scores, threshold).tolist() == ops.nms(*tensors, threshold).tolist()
    want = ops.batched_nms(*tensors, torch.tensor(labels), threshold)
    assert yoloref.nms(corners, scores, threshold, labels).tolist() == want.tolist()


def test_each_finding_of_the_checker_is_true():
    report = yolocheck.check(Path(__file__).with_name("torchvision_adapter.py"))
    assert {fault.cause for fault in report.faults} == {
        Cause.ZERO_OVER_ZERO,
        Cause.INTEGER_OVERFLOW,
    }
    huge = torch.tensor([[0, 0, 60000, 60000], [30000, 0, 90000, 60000]], dtype=torch.int32)
    assert ops.box_iou(huge[:1], huge[1:]) > 1
    assert ops.box_iou(torch.ones(1, 4), torch.ones(1, 4)).isnan().all()
    assert "negative coordinates" in report.notes[0]
    apart = torch.tensor([[0.0, 0, 99, 99], [-100, -100, -1, -1]])
    assert len(ops.batched_nms(apart, torch.tensor([0.9, 0.8]), torch.tensor([0, 1]), 0.5)) == 1
