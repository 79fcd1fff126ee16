"""Finding the simplest NMS that explains which candidates an application kept.

A result is consistent with an NMS if no two kept boxes overlap by more than its threshold, and
every dropped box overlaps a kept box of higher rank by more than that.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from yolocheck.probe.candidates import compute_ious
from yolocheck.probe.labels import OBJECTNESS_ALONE, OBJECTNESS_IGNORED, ScoreRule
from yolocheck.probe.layouts import LAYOUTS
from yolocheck.probe.manifest import ProbeManifest
from yolocheck.probe.transforms import convert_from_corner_size, convert_to_center_size
from yolocheck.probe.verdict import Fault
from yoloref.validation import Array

_MAX_SCORE_THRESHOLD = 0.72
_MAX_IOU_THRESHOLD = 0.81  # Just below the IoU of the duplicates.
DUPLICATES = Fault(
    "duplicates", "duplicates with an IoU of 0.83 remain: NMS is missing, or gets other boxes"
)


class Survivors(NamedTuple):
    """What became of N candidates in I images.

    Attributes:
        spaces: The corners (I, N, 4) in each coordinate system in which NMS may have run.
        is_kept: (I, N): the candidate was reported.
        is_dropped: (I, N): the model output it, and it was not reported.
        is_unknown: (I, N): the model output it, and a report of it could not be recognised.
        iou_margin: The error that resizing and rounding may give an IoU.
    """

    spaces: list[Array]
    is_kept: Array
    is_dropped: Array
    is_unknown: Array
    iou_margin: float


class _Choice(NamedTuple):
    value: Any
    fault: Fault | None = None


class _Suppression(NamedTuple):
    """The faults of an NMS, and (I, N) which candidates were wrongly dropped or kept."""

    faults: list[Fault]
    is_lost: Array
    is_extra: Array


def _convert_to_corner_size(boxes: Array) -> Array:
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


_BOX_READINGS = [
    _Choice(lambda boxes: boxes),
    _Choice(
        convert_from_corner_size,
        Fault("nms_corners", "NMS is given corners, where it expects a corner and a size"),
    ),
    _Choice(
        lambda boxes: convert_from_corner_size(convert_to_center_size(boxes)),
        Fault(
            "nms_centres",
            "NMS is given centres, where it expects corners; or it divides by the smaller area",
        ),
    ),
    *(
        _Choice(convert, Fault("duplicates", "duplicates remain: NMS takes a size for a corner"))
        for convert in (_convert_to_corner_size, convert_to_center_size)
    ),
]
_UNCLAMPED = Fault(
    "nms_unclamped",
    "boxes that are diagonally apart suppress each other: the overlap is not clamped at 0",
)
_CLAMPS = [_Choice(0.0), _Choice(-np.inf, _UNCLAMPED)]


def _list_rankings(manifest: ProbeManifest, rule: ScoreRule) -> Iterator[_Choice]:
    yield _Choice(rule.scores)
    layout = LAYOUTS[manifest.layout]
    scores = np.array([candidate.score for candidate in manifest.candidates])
    objectness = np.array([candidate.objectness for candidate in manifest.candidates])
    if rule.faults:  # The score may be wrong only where it is printed.
        yield _Choice(scores)
    # Format 1 gives all candidates one objectness, which would be consistent with any order.
    if layout.has_objectness and len(set(objectness[objectness > 0.5]) - {1.0}) > 1:
        yield _Choice(objectness, OBJECTNESS_ALONE)
        yield _Choice(scores / objectness, OBJECTNESS_IGNORED)
    yield _Choice(-scores, Fault("nms_order", "NMS keeps the lowest score, and not the highest"))
    # A raw head's slots vary with the image; only the order of the heads is known.
    slots = [c.stride if layout.has_raw_heads else c.slot for c in manifest.candidates]
    yield _Choice(-np.array(slots), Fault("nms_order", "NMS does not sort the boxes by score"))


def _list_filters(
    manifest: ProbeManifest, survivors: Survivors, scores: Array
) -> Iterator[_Choice]:
    """Yield masks (I, N) of the candidates that reach NMS, if they are dropped."""
    is_kept = survivors.is_kept
    is_ever_kept = is_kept.any(axis=0)
    is_relevant = np.array([candidate.role != "low_score" for candidate in manifest.candidates])
    lowest = np.where(is_kept & is_relevant, scores, np.inf).min(axis=1, keepdims=True)
    mask = is_relevant & (scores >= min(_MAX_SCORE_THRESHOLD, lowest.min()))
    yield _Choice(mask)
    for field, noun in ("class_id", "classes"), ("stride", "heads of stride"):
        values = np.array([getattr(candidate, field) for candidate in manifest.candidates])
        is_object = np.array([candidate.role == "object" for candidate in manifest.candidates])
        if absent := sorted(set(values[is_object].tolist()) - set(values[is_ever_kept].tolist())):
            cause = f"nothing is reported from the {noun} {absent}"
            yield _Choice(mask & ~np.isin(values, absent), Fault("missing", cause))
    cause = (
        f"only boxes with scores from {lowest.min():.2f} are reported: "
        "the score threshold is above 0.7, or the number of boxes is limited"
    )
    yield _Choice(mask & (scores >= lowest), Fault("missing", cause))


def judge_suppression(
    manifest: ProbeManifest, survivors: Survivors, rule: ScoreRule, max_error_count: int
) -> tuple[list[Fault], Array]:
    """Explain `survivors`, whose scores follow `rule`, but for `max_error_count` candidates.

    Returns:
        The faults, and (I, N): the candidates that a correct NMS would have treated otherwise.
    """
    roles = np.array([candidate.role for candidate in manifest.candidates])
    class_ids = np.array([candidate.class_id for candidate in manifest.candidates])
    overlaps = [np.prod(1 - np.abs(c.shift)) for c in manifest.candidates if c.role == "neighbor"]
    neighbor_iou = min(overlaps) / (2 - min(overlaps))
    low_threshold = Fault(
        "neighbours",
        f"neighbours with an IoU of {neighbor_iou:.2f} are lost: the NMS threshold is too low",
    )
    # Each range has the IoUs above which a box may be dropped, and above which it must be.
    lower = np.arange(neighbor_iou + 0.01, _MAX_IOU_THRESHOLD, 0.01)
    low = np.arange(0, neighbor_iou, 0.01)
    thresholds = [
        _Choice((lower, np.minimum(lower + 2 * survivors.iou_margin, _MAX_IOU_THRESHOLD))),
        _Choice((np.array([0.9]), np.array([np.inf])), DUPLICATES),
        _Choice(
            (low, np.minimum(low + 2 * survivors.iou_margin, neighbor_iou - 0.03)), low_threshold
        ),
    ]
    groupings = [class_ids[:, None] == class_ids, np.ones((len(roles),) * 2, bool)]
    rankings = list(_list_rankings(manifest, rule))
    filters = list(_list_filters(manifest, survivors, rule.scores))
    may_suppress = (survivors.is_kept | survivors.is_unknown)[:, None] & ~np.eye(
        len(roles), dtype=bool
    )

    def list_results(fault_count: int) -> Iterator[_Suppression]:
        for reading, clamp, boxes in product(_BOX_READINGS, _CLAMPS, survivors.spaces):
            if bool(reading.fault) + bool(clamp.fault) > fault_count:
                continue
            ious = compute_ious(reading.value(boxes), clamp.value) * may_suppress
            for ranking, grouping in product(rankings, groupings):
                ranked = ious * (grouping & (ranking.value >= ranking.value[:, None]))
                highest = ranked.max(axis=-1)
                highest_kept = (ranked * survivors.is_kept[:, None]).max(axis=-1)
                for threshold, score_filter in product(thresholds, filters):
                    choices = threshold, reading, clamp, ranking, score_filter
                    faults = [choice.fault for choice in choices if choice.fault]
                    if len(faults) == fault_count:
                        minimum, maximum = (limit[:, None, None] for limit in threshold.value)
                        lost = survivors.is_dropped & score_filter.value & (highest <= minimum)
                        extra = survivors.is_kept & (highest_kept > maximum)
                        best = (lost | extra).sum(axis=(1, 2)).argmin()
                        yield _Suppression(faults, lost[best], extra[best])

    def count_errors(result: _Suppression) -> int:
        return int(result.is_lost.sum() + result.is_extra.sum())

    baseline = min(list_results(0), key=count_errors)
    error_mask = baseline.is_lost | baseline.is_extra
    if count_errors(baseline) <= max_error_count:
        return [], error_mask
    results = []
    for fault_count in 1, 2:
        results.append(min(list_results(fault_count), key=count_errors))
        if count_errors(results[-1]) <= min(max_error_count, count_errors(baseline) // 3):
            break
    # A second fault must explain something in most images.
    best = min(results, key=lambda r: count_errors(r) + len(r.faults) * len(r.is_lost) / 2)
    error_count = count_errors(baseline)
    if count_errors(best) <= max(error_count // 5, min(max_error_count, error_count // 3)):
        return best.faults, error_mask
    # No known fault fits, so describe the symptoms.
    faults = [DUPLICATES] if baseline.is_extra.sum() > max_error_count else []
    is_lost = baseline.is_lost & (roles != "duplicate")
    if is_lost.any() or not faults:
        lost_classes = sorted(set(class_ids[baseline.is_lost.any(axis=0)].tolist()))
        cause = f"boxes of the classes {lost_classes} are lost, though no better box overlaps them"
        faults.append(Fault("missing", cause) if lost_classes else DUPLICATES)
    return faults, error_mask
