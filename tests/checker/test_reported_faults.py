"""Faults of kinds that public projects have reported, in `tests/fixtures/adapters`.

Each is faulty with its cause, and is verified after the `correction` in its `expected.json`.
"""

import json

import pytest
from support import ROOT, mark_soak_except

import yolocheck
from yolocheck.causes import Cause

CAUSES = {
    "augment_labels_unfiltered": Cause.LABELS_UNFILTERED,
    "crop_boxes_unclipped": Cause.UNCLIPPED,
    "crop_offsets_swapped": Cause.OFFSETS_SWAPPED,
    "mixup_drops_boxes": Cause.MIXUP_BOXES,
    "map_above_one": Cause.ABOVE_ONE,
    "map_class_after_argmax": Cause.CLASS_AFTER_ARGMAX,
    "map_class_without_truth": Cause.ABSENT_CLASS,
    "map_highest_iou_wins": Cause.BEST_IOU_WINS,
    "map_nan_is_match": Cause.NAN_MATCHES,
    "map_no_second_match": Cause.NO_SECOND_MATCH,
    "nms_fixed_class_offset": Cause.FIXED_OFFSET,
    "nms_zero_area": Cause.NAN_SUPPRESSES,
    "ciou_without_atan": Cause.CIOU_ATAN,
    "half_precision_decode": Cause.HALF_CORNERS,
    "tal_long_boxes": Cause.DIALECT,
    "tal_unmasked_maxima": Cause.UNMASKED_MAXIMA,
}


@pytest.mark.parametrize("name", CAUSES)
@pytest.mark.parametrize("seed", mark_soak_except(range(5), [0]))
def test_the_fault_has_its_cause_and_the_twin_is_verified(name, seed, tmp_path):
    directory = ROOT / "tests/fixtures/adapters" / name
    source = (directory / "adapter.py").read_text("utf-8")
    if "import torch" in source:
        pytest.importorskip("torch")
    report = yolocheck.check(directory / "adapter.py", seed=seed)
    assert [fault.cause for fault in report.faults] == [CAUSES[name]], str(report)
    assert report.faults[0].outcome.repeats
    correction = json.loads((directory / "expected.json").read_text("utf-8"))["correction"]
    (tmp_path / "twin.py").write_text(source.replace(*correction), "utf-8")
    twin = yolocheck.check(tmp_path / "twin.py", seed=seed)
    assert twin.status == 0, str(twin)
