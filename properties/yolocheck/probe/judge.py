"""Judging an application's detections, one stage at a time.

The boxes are explained first, whatever their classes and scores. That identifies each detection
with one of the model's candidates, so that the input, the labels and NMS are judged independently.
"""

from collections.abc import Iterator

import numpy as np

from yolocheck.probe.candidates import SENTINELS
from yolocheck.probe.detections import Detections, has_swapped_dimensions
from yolocheck.probe.labels import (
    DOUBLE_SIGMOID,
    OBJECTNESS_ALONE,
    OBJECTNESS_IGNORED,
    ScoreRule,
    judge_classes,
    judge_scores,
    list_score_rules,
)
from yolocheck.probe.manifest import ProbeError, ProbeImage, ProbeManifest
from yolocheck.probe.matching import UNMATCHED
from yolocheck.probe.placement import Matches, judge_placement
from yolocheck.probe.survivors import judge_survivors
from yolocheck.probe.verdict import Fault, Verdict
from yoloref.validation import Array

_MIN_SCORE = 0.1  # A low score threshold is no fault, so detections below this are ignored.


def judge_detections(manifest: ProbeManifest, detections: Detections) -> Verdict:
    """Return the verdict on the `detections` of an application that ran the probe `manifest`."""
    verdict = Verdict()
    verdict.rows = _select_rows(detections.rows, verdict)
    images = _select_images(manifest, detections, verdict)
    if not images:
        return verdict
    undetected = [image.name for image in images if not len(verdict.rows.get(image.name, ()))]
    images = [image for image in images if image.name not in undetected]
    matches, faults = judge_placement(manifest, images, verdict.rows, detections.line_width)
    # A faulty pipeline may move every box out of an image.
    if undetected and not (matches and matches.has_faults):
        verdict.add_fault(Fault("missing", "nothing is detected", ", ".join(undetected)))
    sentinels = _find_sentinels(manifest, verdict.rows, matches)
    for fault in _describe_sentinels(manifest, sentinels):
        verdict.add_fault(fault)
    # An input that hides the rectangles from the model explains any boxes.
    if matches or not sentinels:
        for fault in faults:
            verdict.add_fault(fault)
    if not matches:
        verdict.notes.append("classes, scores and NMS are judged once the boxes are explained")
        return verdict
    if matches.channel_order:
        order = "BGR" if manifest.layout == "yolox" else "RGB"
        verdict.add_fault(Fault("channels", f"red and blue are swapped: the model takes {order}"))
    rule = _judge_labels(matches, verdict)
    judge_survivors(matches, rule, sentinels, verdict)
    for name in (image.name for image in manifest.images if not image.boxes):
        # A mean that differs between the channels gives grey a colour.
        if len(verdict.rows.get(name, ())) and "normalised" not in sentinels:
            verdict.add_fault(Fault("stray", "an image with no object has detections", name))
        if detections.line_width and name not in detections.rows:
            verdict.notes.append(f"{name} has no drawn image; check that it causes no failure")
    verdict.notes += _list_unjudged(manifest, matches)
    return verdict


def _select_rows(rows: dict[str, Array], verdict: Verdict) -> dict[str, Array]:
    """Return the detections to judge, with scores from 0 to 1, and report invalid values."""
    scores = np.concatenate([[], *(image_rows[:, 5] for image_rows in rows.values())])
    scores = scores[np.isfinite(scores)]
    is_percent = len(scores) and np.median(scores[scores >= scores.max() / 2]) > 50
    is_percent = is_percent and scores.max() <= 100
    selected = {}
    for name, image_rows in rows.items():
        image_rows = image_rows / (1, 1, 1, 1, 1, 100 if is_percent else 1)
        is_invalid = np.isinf(image_rows[:, 5]) | (image_rows[:, 5] < 0)
        if is_invalid.any():
            verdict.add_fault(Fault("score", "some scores are NaN, infinite or negative", name))
            image_rows[is_invalid, 5] = np.nan
        image_rows = image_rows[~(image_rows[:, 5] < _MIN_SCORE)]
        is_invalid = ~np.isfinite(image_rows[:, :4]).all(axis=1) | np.isinf(image_rows[:, 4])
        if is_invalid.any():
            verdict.add_fault(Fault("layout", "some boxes or classes are not finite", name))
        # The sigmoid of an empty slot's 0 is 0.5, and the product of two is 0.25.
        is_background = np.isin(image_rows[:, 5].round(2), (0.25, 0.5))
        if is_background.sum() > 20:
            verdict.add_fault(DOUBLE_SIGMOID)
            is_invalid |= is_background
        selected[name] = image_rows[~is_invalid]
    return selected


def _select_images(
    manifest: ProbeManifest, detections: Detections, verdict: Verdict
) -> list[ProbeImage]:
    """Return the images with objects that can be judged, and report the application's failures."""
    for image in manifest.images:
        error = detections.errors.get(image.name, "")
        if manifest.has_dynamic_size and "Expected: " in error:
            raise ProbeError(
                "the application varies the input's size, which its own model allows and the probe "
                "does not; make it pad every image to {}x{}".format(*manifest.input_size)
            )
        if has_swapped_dimensions(error):
            cause = "the input's width and height are swapped, so the runtime rejects it"
            verdict.add_fault(Fault("sides_swapped", cause))
        elif error:
            subject = "an image" if image.boxes else "an image with no object"
            verdict.add_fault(
                Fault("crash", f"the application fails on {subject}: {error}", image.name)
            )
    images = [
        image
        for image in manifest.images
        # Captions cover the whole of a tiny image.
        if image.boxes and image.name not in detections.errors
        if not (image.is_tiny and detections.line_width)
    ]
    if detections.errors:  # The failure may have ended the run before the other images.
        images = [image for image in images if image.name in detections.rows]
    plain = [image for image in images if image.orientation == 1 and not image.is_tiny]
    if not any(len(verdict.rows.get(image.name, ())) for image in plain):
        if not verdict.faults:
            causes = "the score threshold is above 0.94, the input has no colour, or the output "
            causes += f"is not read in the layout {manifest.layout}"
            verdict.add_fault(Fault("nothing", f"nothing is detected: {causes}"))
        return []
    rotated = [image for image in images if image.orientation != 1]
    if rotated and not any(image.name in detections.rows for image in rotated):
        verdict.notes.append("EXIF orientation is not judged: those images have no results")
        images = [image for image in images if image.orientation == 1]
    return images


def _find_sentinels(
    manifest: ProbeManifest, rows: dict[str, Array], matches: Matches | None
) -> dict[str, list[str]]:
    """Return, for each sentinel that the model output, the names of the images that have it."""
    class_ids = [c.class_id for c in manifest.candidates if c.role not in SENTINELS]
    if matches:  # Only detections that are no candidate's box are identified by class.
        rows = {
            image.name: matches.observations.rows[i, matches.indices[i] == UNMATCHED]
            for i, image in enumerate(matches.observations.images)
        }
    sentinels = {}
    for index, candidate in enumerate(manifest.candidates):
        if candidate.role not in SENTINELS:
            continue
        names = [
            name
            for name, image_rows in rows.items()
            if (image_rows[:, 4] == candidate.class_id).sum() == 1
            and not (image_rows[:, 5] > 1.01).any()
        ]
        if candidate.class_id in class_ids or len(names) <= len(rows) / 2:
            names = []
        if matches and not names:
            is_seen = (matches.indices == index).any(axis=1) & matches.is_clear
            names = [matches.observations.images[i].name for i in np.flatnonzero(is_seen)]
            names = names if len(names) > min(matches.max_error_count, 1) else []
        if names:
            sentinels[candidate.role] = names
    return sentinels


def _describe_sentinels(
    manifest: ProbeManifest, sentinels: dict[str, list[str]]
) -> Iterator[Fault]:
    value_range = f"the model takes 0 to {255 if manifest.layout == 'yolox' else 1}"
    causes = {
        "scrambled": "the input's channels are in the wrong memory order: H×W×3 for 3×H×W, or the "
        "reverse",
        "normalised": f"the input is negative, as after a mean is taken off; {value_range}",
        "too_large": f"the input is not divided by 255; {value_range}",
        "too_small": f"the input is divided by 255 once too often; {value_range}",
        "padding": "the padding is not grey: one value may have filled only the first channel",
    }
    for role, names in sentinels.items():
        is_unpadded = "square.png" in names or manifest.input_size[0] != manifest.input_size[1]
        if role == "too_large" and not is_unpadded:
            yield Fault("input_padding", f"the padding is out of range; {value_range}", names[0])
        else:
            yield Fault(f"input_{role}", causes[role], names[0] if role == "padding" else None)


def _judge_labels(matches: Matches, verdict: Verdict) -> ScoreRule:
    """Report the faults of classes and scores, and return how the application computes scores."""
    manifest = matches.observations.manifest
    class_ids = np.array([candidate.class_id for candidate in manifest.candidates])
    masks = [(matches.indices >= 0) & matches.is_clear[:, None]]
    if not matches.max_error_count:  # Coarse images can show a fault, but not its cause.
        masks.append(matches.indices >= 0)
    for mask in masks:
        rows = matches.observations.rows[mask]
        indices = matches.indices[mask]
        max_error_count = len(rows) // 8 if matches.max_error_count else 0
        rule = judge_scores(manifest, rows[:, 5], indices, max_error_count)
        class_fault = judge_classes(rows[:, 4], class_ids[indices], max_error_count)
        if rule.faults or class_fault:
            break
    for fault in rule.faults:
        verdict.add_fault(fault)
    if class_fault and all(fault.kind != "layout" for fault in rule.faults):
        verdict.add_fault(class_fault)
    if np.isnan(rows[:, 5]).all():
        # Without scores, a box shows that one factor of its score is ignored. Both may pass a
        # very low threshold.
        low_scores = [
            candidate
            for index, candidate in enumerate(manifest.candidates)
            if candidate.role == "low_score" and (indices == index).sum() > 1
        ]
        if len(low_scores) == 1:
            fault = OBJECTNESS_IGNORED if low_scores[0].objectness < 0.5 else OBJECTNESS_ALONE
            verdict.add_fault(fault)
            return next(rule for rule in list_score_rules(manifest) if rule.faults == (fault,))
    return rule


def _list_unjudged(manifest: ProbeManifest, matches: Matches) -> Iterator[str]:
    labels = matches.observations.rows[matches.observations.valid_mask][:, 4:]
    if np.isnan(labels[:, 0]).any() and manifest.class_count > 1:
        yield "classes are not judged where a detection has no index or known name (see --names)"
    if np.isnan(labels[:, 1]).any():
        yield "scores are not judged where a detection has none"
    if manifest.input_size[0] == manifest.input_size[1]:
        yield "a square input cannot show that its width and height are swapped; try --size 640x384"
