"""YOLOv1, v3 and v4: anchors assigned by shape, and an ignore threshold. See docs/loss.md."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from yoloref import HeadSpec, LossConfig
from yoloref.layout import CENTER_CHANNELS
from yoloref.matchers import Matches
from yolotf.ops import logits, matchers, terms
from yolotf.ops.inputs import LossInputs
from yolotf.ops.layout import get_slot_indices
from yolotf.ops.logits import LOSS_FUNCTIONS
from yolotf.ops.matchers import gather_per_image, get_axis_indices
from yolotf.ops.overlap import intersection_and_union, plain_iou, split_corners
from yolotf.ops.terms import Term, sum_channels
from yolotf.runtime.backend import Tensor, ops


def match_slots(inputs: LossInputs, config: LossConfig) -> Matches:
    """Return matches in box order. If boxes share a slot, the last sets its box target."""
    xy_min, xy_max = ops.split(inputs.boxes[:, :, None], 2, axis=-1)
    anchors = inputs.anchors
    anchor_mask = _match_anchors(xy_max - xy_min, inputs.spec, config)
    anchor_mask = ops.take(anchor_mask, anchors.anchor_index, -1) & inputs.valid_mask[..., None]

    center = (xy_min + xy_max) / 2
    # Integer division: XLA turns a float division into a product, which can miss a cell border.
    pixel = ops.cast(ops.clip(center, 0.0, 2.0**30), "int32")
    cell = ops.minimum(pixel // anchors.stride, anchors.grid_size - 1)
    cells = [cell]
    masks = [anchor_mask]
    for axis in ops.unstack(ops.eye(2, dtype="int32")) if config.neighbor_cells else ():
        point = (ops.cast(cell, "float32") + 0.5) * ops.cast(anchors.stride, "float32")
        direction = ops.cast(ops.sign(center - point), "int32")
        cells.append(ops.clip(cell + axis * direction, 0, anchors.grid_size - 1))
        masks.append(anchor_mask & ops.any(ops.not_equal(cells[-1], cell), axis=-1))
    slots = ops.stack([get_slot_indices(anchors, cell) for cell in cells], axis=2)
    mask = ops.stack(masks, axis=2)
    has_shared_anchor = len(inputs.spec.used_anchors) < sum(map(len, inputs.spec.masks))
    if not has_shared_anchor and config.anchor_iou is None and config.anchor_ratio is None:
        # For speed: at most one anchor matches, so the anchor axis can be collapsed.
        slots = ops.sum(ops.where(mask, slots, 0), axis=-1, keepdims=True)
        mask = ops.any(mask, axis=-1, keepdims=True)
    return matchers.build_matches(slots, mask)


def _match_anchors(gt_sizes: Tensor, spec: HeadSpec, config: LossConfig) -> Tensor:
    """Return whether each box size (B, M, 1, 2) is assigned to each anchor, as (B, M, K)."""
    anchors = ops.array(spec.anchors, "float32")
    shape_iou = plain_iou((0.0, 0.0, *split_corners(gt_sizes)), (0.0, 0.0, *split_corners(anchors)))
    is_used = ops.array([index in spec.used_anchors for index in range(len(spec.anchors))])
    mask = matchers.match_best_shape(ops.where(is_used, shape_iou, -1.0))
    if config.anchor_iou is not None:
        mask |= shape_iou > config.anchor_iou
    if config.anchor_ratio is not None:
        mask |= matchers.match_ratio(gt_sizes, anchors, config.anchor_ratio)
    return mask


def compute_soft_targets(inputs: LossInputs, matches: Matches, config: LossConfig) -> Tensor:
    """Return the objectness target of each match."""
    if config.obj_target == "one":
        return matches.target
    return terms.paired_overlap(inputs.gather_pairs(matches), inputs.spec, "iou")


def compute_terms(inputs: LossInputs, matches: Matches, config: LossConfig) -> Iterator[Term]:
    """Yield xy, wh, iou, obj and cls for each slot's last match, and noobj for the other slots."""
    spec = inputs.spec
    last = matchers.keep_last_matches(matches, inputs.slot_count)
    pairs = inputs.gather_pairs(last)
    t = pairs.logits
    area = ops.prod((pairs.boxes[..., 2:] - pairs.boxes[..., :2]) / inputs.image_wh, axis=-1)
    size_weight = ops.relu(2 - area) if config.size_weighting else 1.0

    if config.xy_weight:
        target = ops.clip(inputs.coder.get_center_targets(pairs.boxes, pairs.slots), 0.0, 1.0)
        term = sum_channels(LOSS_FUNCTIONS[config.xy_loss], t[..., CENTER_CHANNELS], target)
        yield Term("xy", last, size_weight * term)

    if config.wh_weight and config.wh_loss == "log":
        yield Term("wh", last, size_weight * terms.log_size_loss(pairs, inputs.coder))
    elif config.wh_weight:
        term = terms.sqrt_size_loss(pairs, inputs.coder, inputs.image_wh)
        yield Term("wh", last, size_weight * term)

    if config.iou_loss is not None:
        yield Term("iou", last, size_weight * terms.iou_loss(pairs, spec, config.iou_loss))

    gamma = config.focal_gamma
    obj_loss = partial(logits.focal_bce, gamma=gamma) if gamma else LOSS_FUNCTIONS[config.obj_loss]
    yield Term("obj", last, sum_channels(obj_loss, t[..., spec.objectness], last.target[..., None]))
    is_excluded = inputs.get_matched_mask(last) | _get_overlap_mask(inputs, last, config)
    term = sum_channels(obj_loss, inputs.logits[..., spec.objectness], 0.0)
    yield Term("noobj", None, ops.where(is_excluded, 0.0, term))

    target = compute_class_targets(inputs, matches, config)
    if config.cls_loss == "normalized":
        term = terms.normalized_cross_entropy(t[..., spec.classes], target)
    else:
        term = sum_channels(LOSS_FUNCTIONS[config.cls_loss], t[..., spec.classes], target)
    yield Term("cls", last, term)


def compute_class_targets(inputs: LossInputs, matches: Matches, config: LossConfig) -> Tensor:
    """Return smoothed class targets (B, P, C). Only those of each slot's last match are used."""
    count = inputs.spec.num_classes
    targets = ops.one_hot(gather_per_image(inputs.labels, matches.truth), count, dtype="float32")
    if config.shared_classes == "all":  # Merge the classes of a slot's matches into its last.
        batch_size, match_count = ops.shape(matches.slot)
        last_indices = matchers.find_last_matches(matches, inputs.slot_count)
        segments = gather_per_image(last_indices, matches.slot)
        segments = ops.where(matches.truth >= 0, segments, get_axis_indices(segments))
        segments = ops.reshape(segments + matches.image * match_count, (-1,))
        flat_targets = ops.reshape(targets, (-1, count))
        merged = ops.segment_max(flat_targets, segments, batch_size * match_count)
        targets = ops.relu(ops.reshape(merged, ops.shape(targets)))
    return (1 - config.label_smoothing) * targets + config.label_smoothing / count


def _get_overlap_mask(inputs: LossInputs, last: Matches, config: LossConfig) -> Any:
    """Return whether each slot's box has an IoU above `ignore_threshold`, as (B, S)."""
    if config.ignore_threshold is None:
        return False
    masks = []
    for head_index, predicted in enumerate(inputs.split_by_head(inputs.decode_boxes())):
        boxes = inputs.boxes
        if config.ignore_truths == "head":
            is_in_head = ops.equal(ops.take(inputs.slots.head, last.slot), head_index)
            gt_index = ops.where(is_in_head, last.truth, -1)[:, None]
            gt_mask = ops.any(ops.equal(gt_index, get_axis_indices(boxes)), axis=-1, keepdims=True)
            boxes = ops.where(gt_mask, boxes, 0.0)  # A box with no area overlaps nothing.
        intersection, union = intersection_and_union(  # (B, M, S): the long axis last is faster.
            split_corners(predicted[:, None]), split_corners(boxes[:, :, None])
        )
        masks.append(ops.any(intersection > config.ignore_threshold * union, axis=1))
    return ops.concatenate(masks, axis=1)


def compute_normalizers(inputs: LossInputs, matches: Matches, config: LossConfig) -> dict[str, Any]:
    """Only a mean over the classes has a divisor: every other term is a plain sum."""
    return {"cls": inputs.spec.num_classes} if config.cls_loss == "bce_mean" else {}
