"""YOLOv1, v3 and v4: anchors assigned by shape, and an ignore threshold. See docs/loss.md."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from yoloref import logits, terms
from yoloref.boxes import iou
from yoloref.config import BOOLEANS, Config
from yoloref.decoding import decode_head_boxes
from yoloref.inputs import LossInputs
from yoloref.layout import CENTER_CHANNELS, SIZE_CHANNELS
from yoloref.logits import LOSS_FUNCTIONS
from yoloref.matchers import Matches, match_best_shape, match_ratio
from yoloref.spatial_index import find_overlapping_slots
from yoloref.spec import HeadSpec, Spec
from yoloref.terms import Term, scale_term, sum_channels
from yoloref.validation import IOU_KINDS, Array

CHOICES: Mapping[str, tuple[Any, ...]] = {
    "xy_loss": ("squared", "bce"),
    "wh_loss": ("log", "sqrt"),
    "iou_loss": (None, *IOU_KINDS),
    "size_weighting": BOOLEANS,
    "obj_loss": ("bce", "squared"),
    "obj_target": ("one", "iou"),
    "ignore_truths": ("image", "head"),
    "cls_loss": ("bce", "bce_mean", "normalized", "squared"),
    "shared_classes": ("all", "last"),
    "neighbor_cells": (False, True),
}


class LossTerms(NamedTuple):
    """The weighted terms of each image's loss, as arrays or tensors (B,)."""

    xy: Any
    wh: Any
    iou: Any
    obj: Any
    noobj: Any
    cls: Any

    @property
    def total(self) -> Any:
        """The sum of the terms, (B,)."""
        return sum(self)


@dataclass(frozen=True, kw_only=True)
class LossConfig(Config):
    """The options of the YOLOv1, v3 and v4 losses. docs/loss.md gives the formula of each."""

    family = "yolov3"
    Terms = LossTerms

    # Box terms. `iou_loss` adds 1 − IoU of that kind; zero the xy and wh weights to use it alone.
    xy_loss: Literal["squared", "bce"] = "squared"
    wh_loss: Literal["log", "sqrt"] = "log"
    iou_loss: Literal["iou", "giou", "diou", "ciou"] | None = None
    size_weighting: bool = True  # Multiply box terms by S = 2 − w·h / (W·H).

    # Objectness. An unmatched slot has no loss if its box has an IoU above `ignore_threshold` with
    # a ground-truth box: any in the image, or under "head" any that is matched in the same head.
    obj_loss: Literal["bce", "squared"] = "bce"
    obj_target: Literal["one", "iou"] = "one"
    focal_gamma: float = 0.0
    ignore_threshold: float | None = 0.5
    ignore_truths: Literal["image", "head"] = "image"

    # Classes.
    cls_loss: Literal["bce", "bce_mean", "normalized", "squared"] = "bce"
    shared_classes: Literal["all", "last"] = "all"
    label_smoothing: float = 0.0

    # Further slots that a box is assigned to, besides its best anchor in the cell of its centre.
    anchor_iou: float | None = None  # Anchors whose shape has an IoU above this with the box.
    anchor_ratio: float | None = None  # Anchors whose sides differ by less than this factor.
    neighbor_cells: bool = False  # The nearest horizontal and the nearest vertical neighbour.

    xy_weight: float = 1.0
    wh_weight: float = 1.0
    iou_weight: float = 1.0
    obj_weight: float = 1.0
    noobj_weight: float = 1.0
    cls_weight: float = 1.0
    head_weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._validate_choices(CHOICES)
        self._validate_weights("head_weights")
        self._validate_floats(["focal_gamma"], 0)
        self._validate_floats(["label_smoothing"], 0, 1)
        optional = {"ignore_threshold": (0, 1), "anchor_iou": (0, 1), "anchor_ratio": (1,)}
        for name, bounds in optional.items():
            self._validate_floats([name] if getattr(self, name) is not None else [], *bounds)
        if self.focal_gamma and self.obj_loss != "bce":
            raise ValueError("focal_gamma scales a cross-entropy, so it needs obj_loss='bce'")
        if 0 < self.focal_gamma < 1 and self.obj_target == "iou":
            raise ValueError(
                "focal_gamma below 1 has an unbounded gradient where objectness meets a soft "
                "target, so it cannot go with obj_target='iou'"
            )
        if self.cls_loss == "normalized" and self.shared_classes == "all":
            raise ValueError(
                "cls_loss='normalized' cannot predict two classes in one slot, so it needs "
                "shared_classes='last'"
            )
        if self.iou_loss is None and self.iou_weight not in (0, 1):
            raise ValueError(f"iou_weight has no term to weigh: set iou_loss to one of {IOU_KINDS}")
        if self.label_smoothing == 1:
            raise ValueError("label_smoothing=1 gives every class the same target")

    def validate_spec(self, spec: Spec) -> None:
        validate_anchor_spec(spec, self)

    def build_spec(self, heads: HeadSpec) -> HeadSpec:
        return replace(heads, scale_x_y=2 if self.neighbor_cells else 1)

    def get_term_weights(self, head_index: int, spec: Any = None) -> LossTerms:
        scale = 1.0 if self.head_weights is None else self.head_weights[head_index]
        return LossTerms(*(scale * getattr(self, f"{term}_weight") for term in LossTerms._fields))


DEFAULT = LossConfig()


def validate_anchor_spec(spec: Spec, config: Any) -> None:
    """Raise ValueError unless the slots of `spec` can decode the boxes that `config` assigns."""
    if not isinstance(spec, HeadSpec):
        raise ValueError(f"this loss needs the anchors of a HeadSpec, got {spec}")
    if config.head_weights is not None and len(config.head_weights) != len(spec.heads):
        raise ValueError(
            f"head_weights has {len(config.head_weights)} entries for {len(spec.heads)} heads"
        )
    if config.neighbor_cells and any(head.scale_x_y < 2 for head in spec.heads):
        raise ValueError(
            "neighbor_cells needs scale_x_y >= 2, so that a slot can decode a centre half a cell "
            f"outside its cell, got {spec.scale_x_y}"
        )
    if spec.coder.is_bounded and (config.anchor_ratio or 0) > 4:
        raise ValueError(
            f"anchor_ratio={config.anchor_ratio} assigns boxes that size_decode='bounded' cannot "
            "decode: its limit is 4 anchors"
        )


def match_slots(inputs: LossInputs, config: LossConfig) -> Matches:
    """Return matches in box order. If boxes share a slot, the last sets its box target."""
    image, gt_index = np.nonzero(inputs.valid_mask)
    xy_min, xy_max = np.split(inputs.boxes[image, gt_index], 2, axis=-1)
    anchors = inputs.anchors
    anchor_mask = _match_anchors(xy_max - xy_min, inputs.spec, config)[:, anchors.anchor_index]

    center = (xy_min + xy_max)[:, None] / 2
    cell = np.clip(np.floor(center) // anchors.stride, 0, anchors.grid_size - 1)
    cells = [cell]
    masks = [anchor_mask]
    for axis in np.eye(2) if config.neighbor_cells else ():
        direction = np.sign(center - (cell + 0.5) * anchors.stride)
        cells.append(np.clip(cell + axis * direction, 0, anchors.grid_size - 1))
        masks.append(anchor_mask & (cells[-1] != cell).any(axis=-1))
    rows, columns = np.nonzero(np.concatenate(masks, axis=1))
    slots = np.concatenate([anchors.get_slot_indices(cell) for cell in cells], axis=1)
    return Matches(image[rows], slots[rows, columns], gt_index[rows], np.ones(len(rows)))


def _match_anchors(gt_sizes: Array, spec: HeadSpec, config: LossConfig) -> Array:
    """Return whether each box size (N, 2) is assigned to each of `spec.anchors`, as (N, K)."""
    anchors = np.array(spec.anchors)
    shape_iou = iou(np.hstack([0 * gt_sizes, gt_sizes]), np.hstack([0 * anchors, anchors]))
    is_used = [index in spec.used_anchors for index in range(len(anchors))]
    mask = match_best_shape(np.where(is_used, shape_iou, -1))
    if config.anchor_iou is not None:
        mask |= shape_iou > config.anchor_iou
    if config.anchor_ratio is not None:
        mask |= match_ratio(gt_sizes[:, None], anchors, config.anchor_ratio)
    return mask


def compute_soft_targets(inputs: LossInputs, matches: Matches, config: LossConfig) -> Array:
    """Return the objectness target of each match."""
    if config.obj_target == "one":
        return matches.target
    return terms.paired_overlap(inputs.gather_pairs(matches), inputs.spec, "iou")[0]


def compute_terms(inputs: LossInputs, matches: Matches, config: LossConfig) -> Iterator[Term]:
    """Yield xy, wh, iou, obj and cls for each slot's last match, and noobj for the other slots."""
    spec = inputs.spec
    last = inputs.keep_last_matches(matches)
    pairs = inputs.gather_pairs(last)
    t = pairs.logits
    area = ((pairs.boxes[:, 2:] - pairs.boxes[:, :2]) / inputs.image_wh).prod(axis=-1)
    # A box that extends outside the image can have an area above 2. Its weight stays at 0.
    size_weight = np.maximum(2 - area, 0) if config.size_weighting else np.ones(len(t))

    target = spec.coder.get_center_targets(pairs.boxes, pairs.slots).clip(0, 1)
    term = sum_channels(LOSS_FUNCTIONS[config.xy_loss], t[:, CENTER_CHANNELS], target)
    yield Term("xy", last, CENTER_CHANNELS, *scale_term(term, size_weight))

    if config.wh_loss == "log":
        term = terms.log_size_loss(pairs, spec.coder)
    else:
        term = terms.sqrt_size_loss(pairs, spec.coder, inputs.image_wh)
    yield Term("wh", last, SIZE_CHANNELS, *scale_term(term, size_weight))

    if config.iou_loss is not None:
        term = terms.iou_loss(pairs, spec, config.iou_loss)
        yield Term("iou", last, spec.box, *scale_term(term, size_weight))

    gamma = config.focal_gamma
    obj_loss = partial(logits.focal_bce, gamma=gamma) if gamma else LOSS_FUNCTIONS[config.obj_loss]
    term = sum_channels(obj_loss, t[:, spec.objectness], last.target[:, None])
    yield Term("obj", last, spec.objectness, *term)
    is_background = ~(inputs.get_matched_mask(last) | _get_overlap_mask(inputs, last, config))
    term = sum_channels(obj_loss, inputs.get_channels(spec.objectness), 0.0)
    yield Term("noobj", slice(None), spec.objectness, *scale_term(term, is_background))

    target = compute_class_targets(inputs, matches, config)
    if config.cls_loss == "normalized":
        term = terms.normalized_cross_entropy(t[:, spec.classes], target)
    else:
        term = sum_channels(LOSS_FUNCTIONS[config.cls_loss], t[:, spec.classes], target)
    yield Term("cls", last, spec.classes, *term)


def compute_class_targets(inputs: LossInputs, matches: Matches, config: LossConfig) -> Array:
    """Return smoothed class targets (P, C) for the matches of `inputs.keep_last_matches`."""
    last = inputs.keep_last_matches(matches)
    sources = matches if config.shared_classes == "all" else last
    targets = np.zeros((len(last.slot), inputs.spec.num_classes))
    rows = np.searchsorted(inputs.get_flat_indices(last), inputs.get_flat_indices(sources))
    targets[rows, inputs.labels[sources.image, sources.truth]] = 1
    return (1 - config.label_smoothing) * targets + config.label_smoothing / targets.shape[1]


def _get_overlap_mask(inputs: LossInputs, last: Matches, config: LossConfig) -> Array:
    """Return whether each slot's box has an IoU above `ignore_threshold`, as (B, S)."""
    if (threshold := config.ignore_threshold) is None:
        return np.zeros(1, bool)
    masks = []
    for head_index, head in enumerate(inputs.spec.heads):
        gt_mask = inputs.valid_mask
        if config.ignore_truths == "head":
            head_matches = last.take(inputs.slots.head[last.slot] == head_index)
            gt_mask = np.zeros_like(gt_mask)
            gt_mask[head_matches.image, head_matches.truth] = True
        predicted = decode_head_boxes(inputs.raw[head_index], head_index, inputs.spec)
        cell = float(head.stride), head.scale_x_y
        masks.append(find_overlapping_slots(predicted, inputs.boxes, gt_mask, threshold, *cell))
    return np.concatenate(masks, axis=1)


def compute_normalizers(inputs: LossInputs, matches: Matches, config: LossConfig) -> dict[str, Any]:
    """Only a mean over the classes has a divisor: every other term is a plain sum."""
    return {"cls": inputs.spec.num_classes} if config.cls_loss == "bce_mean" else {}
