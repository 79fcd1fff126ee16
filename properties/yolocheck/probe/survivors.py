"""Judging which of the model's candidates an application reported, and what else it reported."""

import numpy as np

from yolocheck.probe.candidates import SENTINELS
from yolocheck.probe.labels import ScoreRule
from yolocheck.probe.matching import REPEATED, UNMATCHED, has_area
from yolocheck.probe.placement import Matches
from yolocheck.probe.suppression import Survivors, judge_suppression
from yolocheck.probe.verdict import Fault, Verdict
from yoloref.validation import Array

# The fraction of boxes that may match no candidate, if boxes are distorted or read from lines.
_MAX_STRAY_FRACTION = 0.15


def judge_survivors(
    matches: Matches, rule: ScoreRule, sentinels: dict[str, list[str]], verdict: Verdict
) -> None:
    """Add to `verdict` the faults of NMS, and the detections that are no candidate.

    Args:
        matches: The detections and their candidates.
        rule: How the application computes scores.
        sentinels: For each sentinel that the model output, the names of the images that have it.
        verdict: The verdict so far.
    """
    manifest = matches.observations.manifest
    names = np.array([image.name for image in matches.observations.images])
    roles = np.array([candidate.role for candidate in manifest.candidates])
    colors = np.array([candidate.color for candidate in manifest.candidates])
    is_kept = (matches.indices[..., None] == np.arange(len(roles))).any(axis=1)
    is_color_kept = is_kept @ (colors[:, None] == colors)
    is_output = matches.prediction.is_output[matches.channel_order] & ~np.isin(roles, SENTINELS)
    is_dropped = is_output & ~is_kept

    is_unknown = _find_unobservable(matches, is_kept, is_dropped)
    # Saturated padding hides the rectangle of its own colour.
    is_unknown |= np.isin(names, sentinels.get("padding", []))[:, None] & ~is_color_kept
    lacks_object = is_dropped[:, roles == "object"].any(axis=1)
    is_unknown |= _judge_strays(matches, sentinels, lacks_object, verdict)[:, None]

    is_clear = matches.is_clear
    if (matches.indices[is_clear] == REPEATED).sum() > 3 * matches.max_error_count:
        verdict.add_fault(Fault("duplicates", "the same box is reported more than once"))
    color_counts = is_color_kept[:, roles == "object"].sum(axis=1)
    if not verdict.faults and len(coarse := names[~is_clear & (color_counts < 4)]):
        verdict.add_fault(Fault("missing", "most objects are lost", str(coarse[0])))
    if not is_clear.any():
        verdict.notes.append("NMS is judged once the boxes are large enough to tell apart")
        return

    input_boxes = matches.prediction.stages[0][matches.channel_order, is_clear][
        :, roles == "object"
    ]
    median_side = np.median(input_boxes[..., 2:] - input_boxes[..., :2])
    survivors = Survivors(
        [boxes[is_clear] for boxes in matches.spaces],
        is_kept[is_clear],
        (is_dropped & ~is_unknown)[is_clear],
        (is_dropped & is_unknown)[is_clear],
        iou_margin=0.02 + (0.6 + manifest.box_resolution) / max(median_side, 1),
    )
    faults, error_mask = judge_suppression(manifest, survivors, rule, matches.max_error_count)
    for fault in faults:
        verdict.add_fault(fault._replace(picture=str(names[is_clear][error_mask.sum(1).argmax()])))
    is_other_class = roles == "other_class"
    if survivors.is_dropped[:, is_other_class].any() and not is_kept[:, is_other_class].any():
        verdict.notes.append("NMS lets boxes of different classes suppress each other")


def _find_unobservable(matches: Matches, is_kept: Array, is_dropped: Array) -> Array:
    """Return (I, N): the candidates that may have survived NMS without a recognisable report."""
    observations = matches.observations
    order = matches.channel_order
    _, _, mapped, clipped = (stage[order] for stage in matches.prediction.stages)
    # A faulty pipeline moves boxes out of the image, where an application may discard them.
    is_unknown = ~has_area(matches.prediction.variants[1, order]) | ~has_area(clipped)
    is_partly_outside = (np.abs(mapped - clipped) > 1).any(axis=-1)
    if observations.line_width or not (is_kept & is_partly_outside).any():
        is_unknown |= is_partly_outside
    if np.isnan(observations.rows[..., 4]).all():
        is_unknown |= np.array([c.role == "other_class" for c in observations.manifest.candidates])
    if observations.line_width:  # Captions hide a few boxes at random; a fault loses the same ones.
        is_unknown |= (is_dropped & ~is_unknown).sum(axis=0) <= is_kept.sum(axis=0)
    return np.asarray(is_unknown)


def _judge_strays(
    matches: Matches, sentinels: dict[str, list[str]], lacks_object: Array, verdict: Verdict
) -> Array:
    """Report the detections that match no candidate; return (I,) where one may be a lost one."""
    observations = matches.observations
    sentinel_classes = [c.class_id for c in observations.manifest.candidates if c.role in sentinels]
    is_stray = observations.valid_mask & (matches.indices == UNMATCHED)
    stray_counts = (is_stray & ~np.isin(observations.rows[..., 4], sentinel_classes)).sum(axis=1)
    limit = _MAX_STRAY_FRACTION * (matches.indices >= 0).sum() if matches.max_error_count else 0
    if stray_counts.sum() <= limit:
        return np.asarray((stray_counts > 0) & (not observations.line_width))
    name = observations.images[stray_counts.argmax()].name
    if lacks_object[stray_counts > 0].any():
        cause = "some boxes are misplaced, in no way that is known"
        verdict.add_fault(Fault("misplaced", cause, name))
    else:
        verdict.add_fault(Fault("stray", "there are boxes that the model never outputs", name))
    return np.asarray(stray_counts > 0)
