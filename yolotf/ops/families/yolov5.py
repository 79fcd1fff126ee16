"""YOLOv5: anchors assigned by side ratio, in neighbouring cells too. See docs/families.md."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from yoloref.families.yolov5 import NOMINAL_SIDE, YOLOv5Config
from yoloref.matchers import Matches
from yolotf.ops import logits, terms
from yolotf.ops.inputs import LossInputs
from yolotf.ops.layout import get_slot_indices
from yolotf.ops.matchers import build_matches, find_last_matches, gather_per_image, match_ratio
from yolotf.ops.terms import Term, sum_channels
from yolotf.runtime.backend import Tensor, ops


def match_slots(inputs: LossInputs, config: YOLOv5Config) -> Matches:
    """Return the centres' own cells, then the neighbours to the left, above, right and below."""
    xy_min, xy_max = ops.split(inputs.boxes[:, :, None], 2, axis=-1)
    anchors = inputs.anchors
    anchor_sizes = ops.take(ops.array(inputs.spec.anchors, "float32"), anchors.anchor_index, axis=0)
    anchor_mask = match_ratio(xy_max - xy_min, anchor_sizes, config.anchor_ratio)

    # Integers in half pixels and half cells, because a float division can miss a cell border.
    half_pixels = ops.clip(xy_min + xy_max, -(2.0**30), 2.0**30)
    floor, ceil = (ops.cast(rounding(half_pixels), "int32") for rounding in (ops.floor, ops.ceil))
    center = floor // anchors.stride  # (B, M, K, 2), in half cells.
    image_wh = 2 * anchors.grid_size * anchors.stride
    candidates = [(anchor_mask, center)]
    border_distances = (-1, floor, ceil), (1, image_wh - ceil, image_wh - floor)
    for sign, rounded_down, rounded_up in border_distances if config.neighbor_cells else ():
        is_in_first_half = ops.equal(rounded_down // anchors.stride % 2, 0)
        has_neighbor = is_in_first_half & (rounded_up > 2 * anchors.stride)
        for axis, step in enumerate(ops.unstack(sign * ops.eye(2, dtype="int32"))):
            candidates.append((anchor_mask & has_neighbor[..., axis], center + step))
    mask, positions = (ops.stack(list(field), axis=1) for field in zip(*candidates, strict=True))
    slots = get_slot_indices(anchors, ops.clip(positions // 2, 0, anchors.grid_size - 1))
    return build_matches(slots, mask, gt_axis=2)


def compute_soft_targets(inputs: LossInputs, matches: Matches, config: YOLOv5Config) -> Tensor:
    """Return the objectness target of each match: its IoU, clipped at 0."""
    pairs = inputs.gather_pairs(matches)
    return ops.relu(terms.paired_overlap(pairs, inputs.spec, config.iou_loss, config.iou_epsilon))


def compute_terms(inputs: LossInputs, matches: Matches, config: YOLOv5Config) -> Iterator[Term]:
    """Yield box and cls for every match, and obj against the target of each slot's last match."""
    spec = inputs.spec
    pairs = inputs.gather_pairs(matches)
    yield Term("box", matches, terms.iou_loss(pairs, spec, config.iou_loss, config.iou_epsilon))
    negative = config.label_smoothing / 2
    yield Term("cls", matches, terms.class_bce(pairs, spec, 1 - negative, negative))

    last_indices = find_last_matches(matches, inputs.slot_count)
    target = ops.where(last_indices >= 0, gather_per_image(matches.target, last_indices), 0.0)
    t = inputs.logits[..., spec.objectness]
    yield Term("obj", None, sum_channels(logits.bce, t, target[..., None]))


def compute_normalizers(
    inputs: LossInputs, matches: Matches, config: YOLOv5Config
) -> dict[str, Any]:
    """Return the divisors that make each term a mean within its head."""
    batch_size = ops.cast(inputs.batch_size, "float32")
    is_used = ops.cast(matches.truth >= 0, "float32")
    match_counts = ops.maximum(inputs.sum_by_head(matches, is_used), 1.0)
    slot_counts = ops.stack([end - start for start, end in pairwise(inputs.head_starts)])
    scale = ops.square(ops.max(inputs.image_wh) / NOMINAL_SIDE) if config.scale_weights else 1.0
    factor = batch_size if config.batch_factor else 1.0
    return {
        "box": match_counts / factor,
        "obj": batch_size * ops.cast(slot_counts, "float32") / scale / factor,
        "cls": match_counts * inputs.spec.num_classes / factor,
    }
