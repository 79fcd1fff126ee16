"""Judging where the boxes are, image by image, and identifying them with the candidates."""

import dataclasses
from typing import NamedTuple

import numpy as np

from yolocheck.probe.geometry import (
    MAX_MISMATCH,
    Explanation,
    explain_geometry,
    is_from_another_image,
)
from yolocheck.probe.images import get_stored_image
from yolocheck.probe.layouts import LAYOUTS
from yolocheck.probe.manifest import ProbeImage, ProbeManifest
from yolocheck.probe.matching import (
    Observations,
    Prediction,
    build_observations,
    compute_mismatch,
    has_area,
    match_detections,
    predict_boxes,
)
from yolocheck.probe.transforms import list_correct_pipelines
from yolocheck.probe.verdict import Fault
from yoloref.validation import Array

_EXIF_IGNORED = "EXIF orientation is ignored, so the model sees photos sideways"
_EXIF_PARTLY = (
    "boxes are misplaced only where there is an EXIF orientation, "
    "as when it is applied to the pixels or to the size, but not to both"
)


class Matches(NamedTuple):
    """The I images whose boxes are explained.

    Attributes:
        channel_order: 1 if red and blue are swapped, and otherwise 0.
        indices: (I, D): each detection's candidate, `UNMATCHED` or `REPEATED`.
        is_clear: (I,): whether the boxes are large enough to tell the candidates apart.
        spaces: The candidates' corners (I, N, 4) in each coordinate system that NMS may use.
        has_faults: Whether the pipeline that explains the boxes is faulty.
    """

    observations: Observations
    prediction: Prediction
    channel_order: int
    indices: Array
    is_clear: Array
    spaces: list[Array]
    has_faults: bool

    @property
    def max_error_count(self) -> int:
        """How many matches may be wrong, because boxes are distorted or were read from lines."""
        return 2 if self.has_faults or self.observations.line_width else 0


def judge_placement(
    manifest: ProbeManifest, images: list[ProbeImage], rows: dict[str, Array], line_width: float
) -> tuple[Matches | None, list[Fault]]:
    """Explain the boxes in `rows` (D, 6) of each of `images`.

    Returns:
        The matches, or None if no image's boxes are explained; and the faults of the boxes.
    """
    plain = [image for image in images if image.orientation == 1 and not image.is_tiny]
    if _has_whole_input_pixels(manifest, plain, rows):
        manifest = dataclasses.replace(manifest, box_resolution=manifest.box_resolution + 1)
    observations = build_observations(manifest, plain, rows, line_width)
    explanation = explain_geometry(observations)

    def is_explained(image: ProbeImage) -> bool:
        single = build_observations(manifest, [image], rows, line_width)
        mismatch = compute_mismatch(single, predict_boxes(single, explanation.pipeline))[0]
        if explanation.faults or line_width:  # Clipping or captions distort some of the boxes.
            return bool(mismatch <= 2 * MAX_MISMATCH)
        return bool(mismatch <= MAX_MISMATCH and has_area(rows[image.name]).mean() > 0.5)

    explained = [image for image in plain if is_explained(image)]
    faults = []
    unexplained = [image for image in plain if image not in explained]
    if unexplained and not explanation.faults:
        faults.append(_describe_unexplained(observations, unexplained, rows))
    if not explained or (faults and faults[0].kind == "layout"):
        return None, faults
    for image in images:
        if image in plain or (image.is_tiny and explanation.faults):
            continue  # Whether a tiny image is enlarged is not known, and changes a fault's effect.
        stored = get_stored_image(image)
        if is_explained(image):
            explained.append(image)
        elif is_explained(stored):
            explained.append(stored)
            faults.append(Fault("exif_ignored", _EXIF_IGNORED, image.name))
        elif not unexplained and image.is_tiny:
            cause = "boxes are misplaced in an image that is smaller than the input"
            faults.append(Fault("misplaced", cause, image.name))
        elif not unexplained:
            faults.append(Fault("exif_partly", _EXIF_PARTLY, image.name))
    if any(fault.kind == "exif_partly" for fault in faults):
        faults = [fault for fault in faults if fault.kind != "exif_ignored"]
    matches = _match_images(build_observations(manifest, explained, rows, line_width), explanation)
    # With swapped channels, a candidate may lie outside the image.
    if not (explanation.faults or unexplained or matches.channel_order):
        faults += [
            Fault("stray", "there are boxes with no area", image.name)
            for image in plain
            if not has_area(rows[image.name]).all()
        ]
    return matches, [*_measure_faults(matches, explanation), *faults]


def _has_whole_input_pixels(
    manifest: ProbeManifest, images: list[ProbeImage], rows: dict[str, Array]
) -> bool:
    """Return whether boxes were truncated to whole pixels of the input before being mapped back.

    That moves edges by up to a pixel. Unlike a wrong offset, it also leaves no box between pixels.
    """
    input_size = np.tile(manifest.input_size, 2)
    for pipeline in list_correct_pipelines(manifest):
        distances = []
        for image in images:
            gain, padding = pipeline.resize.compute_mapping(np.tile(image.size, 2), input_size)
            if gain[0] < 0.2:  # Otherwise the image's own pixels are too coarse to tell.
                edges = rows[image.name][:, [0, 2]] * gain[0] + padding[0]
                distances += np.abs((edges + 0.55) % 1 - 0.5).ravel().tolist()
        if len(distances) >= 20 and np.mean(np.less(distances, 0.22)) > 0.9:
            return True
    return False


def _match_images(observations: Observations, explanation: Explanation) -> Matches:
    prediction = predict_boxes(observations, explanation.pipeline)
    order, indices = match_detections(observations, prediction)
    is_object = [candidate.role == "object" for candidate in observations.manifest.candidates]
    boxes = prediction.variants[0, order][:, is_object]
    # The distance between neighbouring candidates grows with the mapped rectangle.
    sides = (
        np.abs(boxes[..., 2:] - boxes[..., :2]) / prediction.tolerances[0, order][:, is_object, 2:]
    )
    is_clear = np.median(sides, axis=(1, 2)) > 3
    is_clear &= [not image.is_tiny for image in observations.images]
    spaces = [stage[order] for stage in prediction.stages]
    if explanation.faults:
        spaces.append(prediction.variants[0, order])
    else:  # Every correct resizing gives the same boxes, so which one was used is not known.
        pipelines = list_correct_pipelines(observations.manifest)
        spaces = [spaces[2], *(predict_boxes(observations, p).stages[0][order] for p in pipelines)]
    has_faults = bool(explanation.faults)
    return Matches(observations, prediction, order, indices, is_clear, spaces, has_faults)


def _measure_faults(matches: Matches, explanation: Explanation) -> list[Fault]:
    """Return the explanation's faults, with the image that has the largest error, and its size."""
    if not explanation.faults:
        return []
    observations = matches.observations
    correct = list_correct_pipelines(observations.manifest)[0]
    expected = predict_boxes(observations, correct).stages[2][matches.channel_order]
    expected = np.take_along_axis(expected, matches.indices.clip(0)[..., None], axis=1)
    is_object = np.array([c.role == "object" for c in observations.manifest.candidates])
    mask = (matches.indices >= 0) & is_object[matches.indices.clip(0)]
    errors = np.where(mask, np.abs(observations.rows[..., :4] - expected).max(axis=-1), 0).max(1)
    sizes = np.array([image.size for image in observations.images])
    input_errors = errors * (observations.manifest.input_size / sizes).min(axis=1)
    worst = input_errors.argmax()
    amounts = round(float(errors[worst]), 1), round(float(input_errors[worst]), 1)
    name = observations.images[worst].name
    # The distance of a box that was decoded in another layout means nothing.
    return [
        fault if fault.kind == "layout" else Fault(fault.kind, fault.cause, name, *amounts)
        for fault in explanation.faults
    ]


def _describe_unexplained(
    observations: Observations, unexplained: list[ProbeImage], rows: dict[str, Array]
) -> Fault:
    """Return what can be said of boxes that no known pipeline gives."""
    manifest = observations.manifest
    name = unexplained[0].name
    all_rows = np.vstack([rows[image.name] for image in unexplained])
    layout = LAYOUTS[manifest.layout]
    is_total = len(unexplained) == len(observations.images)
    if is_total and (all_rows[:, 5] > 1.01).any() and not layout.has_raw_heads:
        cause = (
            "coordinates are taken for scores: the output is read transposed, "
            f"or with rows of another length than in the layout {manifest.layout}"
        )
        return Fault("layout", cause)
    if has_area(all_rows).mean() < 0.5:
        return Fault("misplaced", "most boxes have no area, as if clipped to the image", name)
    indices = [observations.images.index(image) for image in unexplained]
    if 2 * sum(is_from_another_image(observations, i, manifest.images) for i in indices) >= len(
        indices
    ):
        cause = "an image gets the output, or the size, of another image of its batch"
        return Fault("batch", cause, name)
    formulas = {
        "yolox": "(output + cell) × stride, and exp(output) × stride",
        "anchor": "(2 × output − 0.5 + cell) × stride, and (2 × output)² × anchor",
        "distribution": "(cell + 0.5 ± the expectation of the softmax) × stride",
    }
    cause = "boxes are misplaced, in no way that is known"
    if is_total and layout.box_coding in formulas:
        return Fault("decoding", f"{cause}; the decoding is {formulas[layout.box_coding]}", name)
    return Fault("misplaced", cause, name)
