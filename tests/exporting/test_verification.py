"""An export that differs from its source model is not written."""

import numpy as np
import pytest
from support import TINY_MODEL

import yolotf
from yolotf.errors import CheckFailed
from yolotf.exporting import verification
from yolotf.inference.export_metadata import EmbeddedNms


@pytest.mark.parametrize(
    ("offsets", "options"),
    [
        (([0.5, 0.5, 0, 0], 0), {}),
        ((0, np.nan), {}),
        (([0.5, 0.5, 0, 0], 0), {"nms": True, "score": 0.99}),  # Nothing scores 0.99.
    ],
)
def test_wrong_decoding_is_detected(offsets, options, tmp_path, monkeypatch):
    from yolotf.ops import decoding

    def decode_with_offsets(*arguments, decode=decoding.decode_detections):
        return [x + offset for x, offset in zip(decode(*arguments), offsets, strict=True)]

    monkeypatch.setattr(decoding, "decode_detections", decode_with_offsets)
    with pytest.raises(CheckFailed, match="onnx export differs"):
        yolotf.export_model(TINY_MODEL, "onnx", tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_correct_export_that_detects_nothing_keeps_its_threshold(export_tiny):
    detector = yolotf.load(export_tiny("litert", nms=True, score=0.99).model)
    assert detector.engine.nms.score == 0.99
    assert detector.engine.forward(np.zeros((1, 64, 64, 3), np.uint8))[0][0].shape == (0, 4)


SLOT_BOXES = np.array([[0, 0, 20, 20], [1, 0, 21, 20], [0, 1, 20, 21], [40, 40, 60, 60]], float)
SLOT_SCORES = np.array([[0.9, 0], [0.8, 0], [0, 0.7], [0.1, 0]])


@pytest.mark.parametrize(
    ("kept", "is_valid"),
    [
        pytest.param([0, 2], True, id="correct"),
        pytest.param([], False, id="empty"),
        pytest.param([0], False, id="class-agnostic"),
        pytest.param([0, 1, 2], False, id="duplicate"),
        pytest.param([1, 2], False, id="lower score kept"),
        pytest.param([0, 2, 3], False, id="below the threshold"),
    ],
)
def test_a_wrong_nms_result_is_detected(kept, is_valid):
    detections = SLOT_BOXES[kept], SLOT_SCORES[kept].max(axis=1), SLOT_SCORES[kept].argmax(axis=1)
    nms = EmbeddedNms(0.25, 0.5)
    assert verification._is_valid_nms_result(detections, SLOT_BOXES, SLOT_SCORES, nms) == is_valid
