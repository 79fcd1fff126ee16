"""YOLOX: no anchors, and SimOTA assignment. See docs/families.md."""

import math
from collections.abc import Iterator
from typing import Any

from yoloref.families.yolox import MIN_IOU, MIN_LOG_PROBABILITY, YOLOXConfig, YOLOXTerms
from yoloref.matchers import Matches
from yoloref.spec import Spec
from yolotf.ops import logits, terms
from yolotf.ops.inputs import LossInputs, gather_true_class, get_inside_mask
from yolotf.ops.matchers import gather_per_image, match_simota
from yolotf.ops.overlap import plain_iou, split_corners
from yolotf.ops.terms import Term, sum_channels
from yolotf.runtime.backend import Tensor, ops


def get_center_and_pool_masks(
    inputs: LossInputs, slots: Tensor, config: YOLOXConfig
) -> tuple[Tensor, Tensor]:
    """For `slots` (B or 1, S), return each box's centre region (B, M, S) and the pool (B, 1, S)."""
    points = ops.take(inputs.points, slots, axis=0)
    x, y = split_corners(points[:, None])
    x1, y1, x2, y2 = split_corners(inputs.boxes[:, :, None])
    radius = config.center_radius * ops.take(inputs.slots.stride[:, 0], slots)[:, None]
    is_near = (ops.abs(x - (x1 + x2) / 2) < radius) & (ops.abs(y - (y1 + y2) / 2) < radius)
    is_near &= inputs.valid_mask[..., None]
    is_inside = get_inside_mask(points, inputs.boxes) if config.use_inside else is_near
    return is_near & is_inside, ops.any(is_near | is_inside, axis=1, keepdims=True)


def match_slots(inputs: LossInputs, config: YOLOXConfig) -> Matches:
    """Build the quality matrix, which orders the pairs as the cost does, and apply SimOTA to it."""
    predicted = inputs.decode_boxes()
    class_cost = _compute_class_cost(ops.stop_gradient(inputs.logits), inputs.spec)

    def score_slots(slots: Tensor, predicted: Tensor, class_cost: Tensor) -> tuple[Tensor, Tensor]:
        center_mask, pool_mask = get_center_and_pool_masks(inputs, slots, config)
        gt_corners = split_corners(inputs.boxes[:, :, None])
        overlap = plain_iou(gt_corners, split_corners(predicted[:, None]))
        cost = gather_true_class(class_cost, inputs.labels)
        cost -= config.iou_cost * ops.log(overlap + MIN_IOU)
        # The centre region ranks first by its sign. Adding 10⁶ would erase the cost in float32.
        quality = ops.where(center_mask, 1 / (1 + cost), -cost)
        quality = ops.where(pool_mask & inputs.valid_mask[..., None], quality, -math.inf)
        return quality, ops.where(pool_mask, overlap, 0.0)

    def get_quality(slots: Tensor) -> Tensor:
        return score_slots(slots, *(gather_per_image(x, slots) for x in (predicted, class_cost)))[0]

    all_slots = ops.arange(inputs.slot_count, dtype="int32")[None]
    return match_simota(*score_slots(all_slots, predicted, class_cost), config.top_k, get_quality)


def _compute_class_cost(t: Tensor, spec: Spec) -> Tensor:
    """Return Σ BCE(p, one-hot) for each slot and class (B, S, C), where p = √(σ(obj)·σ(cls))."""
    log_p = -(ops.softplus(-t[..., spec.objectness]) + ops.softplus(-t[..., spec.classes])) / 2
    log_q = ops.maximum(ops.log(-ops.expm1(log_p)), MIN_LOG_PROBABILITY)  # q = 1 − p
    return log_q - ops.sum(log_q, axis=-1, keepdims=True) - ops.maximum(log_p, MIN_LOG_PROBABILITY)


def compute_soft_targets(inputs: LossInputs, matches: Matches, config: YOLOXConfig) -> Tensor:
    """Return each match's target at the true class: its IoU."""
    return terms.paired_overlap(inputs.gather_pairs(matches), inputs.spec, "iou")


def compute_terms(inputs: LossInputs, matches: Matches, config: YOLOXConfig) -> Iterator[Term]:
    """Yield box, cls and optionally l1 for every match, and obj for every slot."""
    spec = inputs.spec
    pairs = inputs.gather_pairs(matches)
    overlap = terms.paired_overlap(pairs, spec, config.iou_loss)
    yield Term("box", matches, 1 - (ops.square(overlap) if config.square_iou else overlap))
    yield Term("cls", matches, terms.class_bce(pairs, spec, matches.target))
    if config.use_l1:
        target = inputs.coder.encode(pairs.boxes, pairs.slots)
        yield Term("l1", matches, terms.l1_loss(pairs.logits[..., spec.box], target))

    target = ops.cast(inputs.get_matched_mask(matches), "float32")[..., None]
    yield Term("obj", None, sum_channels(logits.bce, inputs.logits[..., spec.objectness], target))


def compute_normalizers(
    inputs: LossInputs, matches: Matches, config: YOLOXConfig
) -> dict[str, Any]:
    """Return the number of matches in the batch, or at least 1, as every term's divisor."""
    match_count = ops.sum(ops.cast(matches.truth >= 0, "float32"))
    return dict.fromkeys(YOLOXTerms._fields, ops.maximum(match_count, 1.0))
