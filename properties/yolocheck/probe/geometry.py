"""Finding the simplest pipeline that explains where an application's boxes are."""

from itertools import product
from typing import NamedTuple

import numpy as np

from yolocheck.probe.manifest import ProbeImage
from yolocheck.probe.matching import (
    Observations,
    compute_distances,
    compute_mismatch,
    find_nearest,
    predict_boxes,
)
from yolocheck.probe.transforms import (
    Pipeline,
    add_adjustment,
    describe_adjustment,
    list_correct_pipelines,
    list_faulty_pipelines,
)
from yolocheck.probe.verdict import Fault
from yoloref.validation import Array

MAX_MISMATCH = 0.2  # An image with a larger fraction of unexplained boxes is not explained.
_MIN_BOX_COUNT = 12  # Fewer boxes could fit a faulty pipeline by chance.
_FAULT_PENALTY = 0.02  # The mismatch that one more fault must remove to be reported.


class Explanation(NamedTuple):
    """A pipeline, all its faults, and the mean over images of its mismatch."""

    pipeline: Pipeline
    faults: list[Fault]
    mismatch: float

    @property
    def cost(self) -> float:
        """The lower, the more plausible."""
        return self.mismatch + _FAULT_PENALTY * len(self.faults)


def _evaluate_pipeline(
    observations: Observations, pipeline: Pipeline, *extra_faults: Fault
) -> Explanation:
    mismatch = compute_mismatch(observations, predict_boxes(observations, pipeline))
    has_rows = observations.valid_mask.any(axis=1)
    mean = float(mismatch[has_rows].mean()) if has_rows.any() else 1.0
    return Explanation(pipeline, [*pipeline.faults, *extra_faults], mean)


def _rank_pipelines(observations: Observations, pipelines: list[Pipeline]) -> list[Pipeline]:
    """Sort `pipelines` by how close they are to a few boxes of two non-square images."""
    indices = [i for i, image in enumerate(observations.images) if image.size[0] != image.size[1]]
    indices = [i for i in indices if observations.valid_mask[i].any()][:2] or [0]
    sample = observations._replace(
        images=[observations.images[i] for i in indices], rows=observations.rows[indices, :9]
    )

    def compute_cost(pipeline: Pipeline) -> float:
        distances = compute_distances(sample.rows, predict_boxes(sample, pipeline))
        return float(np.log(distances.min(axis=(0, 3))[sample.valid_mask].clip(1, 1e6)).sum())

    return sorted(pipelines, key=compute_cost)


def _fit_adjustment(observations: Observations, pipeline: Pipeline, kind: str) -> Explanation:
    """Estimate the amounts of an adjustment, by iterating nearest matches and least squares."""
    base = predict_boxes(observations, pipeline).variants[0]
    slopes = predict_boxes(observations, add_adjustment(pipeline, kind, np.ones(2))).variants[0]
    slopes = slopes - base
    boxes = observations.rows[..., :4]
    image_sizes = np.array([[[*image.size, *image.size]] for image in observations.images])
    is_usable = (boxes != 0) & (np.abs(boxes - image_sizes) > 1)  # Not clipped.
    is_usable &= observations.valid_mask[..., None]

    def solve(errors: Array, gradients: Array, mask: Array) -> Array:
        mask = mask & (gradients != 0)
        ratios = errors / np.where(mask, gradients, 1)
        values = [ratios[..., axis::2][mask[..., axis::2]] for axis in (0, 1)]
        return np.array([np.median(value) if len(value) else 0.0 for value in values])

    starts = [np.zeros(2)]
    if kind != "size":  # For a large error, begin by aligning the top left corners of the boxes.
        is_object = [c.role == "object" for c in observations.manifest.candidates]
        present = observations.valid_mask.any(axis=1)
        reduce = np.nanmin if kind == "offset" else np.nanmax
        errors = reduce(boxes[present], axis=1) - reduce(base[0, present][:, is_object], axis=1)
        gradients = reduce(slopes[0, present][:, is_object], axis=1)
        starts.append(solve(errors, gradients, np.array([True, True, False, False])))
    explanations = []
    for amounts in starts:
        for _ in range(4):
            prediction = predict_boxes(observations, add_adjustment(pipeline, kind, amounts))
            orders, indices, _ = find_nearest(observations, prediction)
            selection = (orders, np.arange(len(orders))[:, None], indices)
            amounts = solve(boxes - base[selection], slopes[selection], is_usable)
        adjusted = add_adjustment(pipeline, kind, amounts)
        # A very large factor also enlarges the tolerance, until anything fits.
        if "scale" not in kind or (np.abs(np.log(np.abs(1 + amounts) + 1e-9)) < 1.5).all():
            fault = describe_adjustment(kind, amounts)
            explanations.append(_evaluate_pipeline(observations, adjusted, fault))
    return min(explanations, key=lambda e: e.mismatch, default=Explanation(pipeline, [], 1.0))


def explain_geometry(observations: Observations) -> Explanation:
    """Return the pipeline with the fewest faults that explains the boxes.

    If none does, return the closest correct pipeline, whose mismatch is then large.
    """
    correct = list_correct_pipelines(observations.manifest)
    baseline = min((_evaluate_pipeline(observations, p) for p in correct), key=lambda e: e.cost)
    if baseline.mismatch < _FAULT_PENALTY or observations.valid_mask.sum() < _MIN_BOX_COUNT:
        return baseline
    explanations = [baseline]

    def add_explanations(pipelines: list[Pipeline], adjustable: list[Pipeline]) -> bool:
        """Return whether the best explanation so far leaves nothing for another fault."""
        new = [_evaluate_pipeline(observations, pipeline) for pipeline in pipelines]
        if min(explanation.mismatch for explanation in new) >= _FAULT_PENALTY:
            kinds = "offset", "size", "scale", "input_scale"
            new += [_fit_adjustment(observations, *pair) for pair in product(adjustable, kinds)]
        limit = min(baseline.mismatch / 3, MAX_MISMATCH)
        explanations.extend(explanation for explanation in new if explanation.mismatch <= limit)
        return min(explanation.mismatch for explanation in explanations) < _FAULT_PENALTY

    one_fault, two_faults = list_faulty_pipelines(observations.manifest)
    one_fault = _rank_pipelines(observations, one_fault)
    if not add_explanations(one_fault[:24], correct):
        add_explanations(_rank_pipelines(observations, two_faults)[:40], one_fault[:8])
    return min(explanations, key=lambda explanation: round(explanation.cost, 2))


def is_from_another_image(observations: Observations, index: int, others: list[ProbeImage]) -> bool:
    """Return whether image `index` has the boxes of one of `others`, or is mapped back like it."""
    image = observations.images[index]
    pairs = [
        pair
        for other in others
        if other.boxes and other.name != image.name and not other.is_tiny
        for pair in [(other, image), (image, other), (other, other)]
    ]
    rows = np.repeat(observations.rows[index, None], len(pairs), axis=0)
    repeated = observations._replace(images=[source for source, _ in pairs], rows=rows)
    targets = [target for _, target in pairs]
    return any(
        compute_mismatch(repeated, predict_boxes(repeated, pipeline, targets)).min() < 0.1
        for pipeline in list_correct_pipelines(observations.manifest)
    )
