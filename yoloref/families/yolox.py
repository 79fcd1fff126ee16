"""YOLOX: no anchors, and SimOTA assignment. See docs/families.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from yoloref import logits, terms
from yoloref.box_coders import YOLOXCoder
from yoloref.boxes import iou
from yoloref.config import BOOLEANS, Config
from yoloref.inputs import LossInputs
from yoloref.matchers import Matches, concatenate_matches, match_simota
from yoloref.spec import AnchorFreeSpec, HeadSpec, Spec
from yoloref.terms import Term
from yoloref.validation import IOU_KINDS, Array, validate_integer

OFF_CENTER_COST = 1e6  # Added outside a box's centre region. It exceeds every other cost.
MIN_LOG_PROBABILITY = -100  # This bound and the next keep the cost finite.
MIN_IOU = 1e-8


class YOLOXTerms(NamedTuple):
    """Each image's contribution to the weighted terms of the batch, as arrays or tensors (B,)."""

    box: Any
    obj: Any
    cls: Any
    l1: Any

    @property
    def total(self) -> Any:
        return sum(self)


@dataclass(frozen=True, kw_only=True)
class YOLOXConfig(Config):
    """The options of the YOLOX loss. docs/families.md gives the formula of each."""

    family = "yolox"
    Terms = YOLOXTerms

    center_radius: float = 1.5  # Half the side of a box's centre region, in cells.
    use_inside: bool = False  # Pool the points inside a box too, and crop its centre region to it.
    top_k: int = 10  # The sum of a box's `top_k` highest IoUs is its number of matches.
    iou_cost: float = 3.0  # The weight of −ln IoU in the assigner's cost.
    iou_loss: Literal["iou", "giou", "diou", "ciou"] = "iou"
    square_iou: bool = True  # The box term is 1 − IoU² instead of 1 − IoU.
    use_l1: bool = False
    box_weight: float = 5.0
    obj_weight: float = 1.0
    cls_weight: float = 1.0
    l1_weight: float = 1.0

    def __post_init__(self) -> None:
        flags = dict.fromkeys(["use_inside", "square_iou", "use_l1"], BOOLEANS)
        self._validate_choices({"iou_loss": IOU_KINDS, **flags})
        self._validate_weights()
        self._validate_floats(["center_radius", "iou_cost"], 0)
        vars(self)["top_k"] = validate_integer(self.top_k, "top_k", 1)
        if self.square_iou and self.iou_loss != "iou":
            raise ValueError(f"{self.iou_loss} may be negative, so it needs square_iou=False")

    def validate_spec(self, spec: Spec) -> None:
        if not isinstance(spec.coder, YOLOXCoder) or spec.branches != 1:
            raise ValueError(f"this loss needs AnchorFreeSpec(..., coding='yolox'), got {spec}")

    def build_spec(self, heads: HeadSpec) -> AnchorFreeSpec:
        return AnchorFreeSpec(heads.strides, heads.num_classes, "yolox")

    def get_term_weights(self, head_index: int, spec: Spec) -> YOLOXTerms:
        return YOLOXTerms(self.box_weight, self.obj_weight, self.cls_weight, self.l1_weight)


def get_center_and_pool_masks(
    inputs: LossInputs, boxes: Array, config: YOLOXConfig
) -> tuple[Array, Array]:
    """Return the centre region (N, S) of each of `boxes` (N, 4), and the candidate pool (S,)."""
    x, y = inputs.points
    radius = config.center_radius * inputs.slots.stride[:, 0]
    center_x, center_y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T[..., None]
    is_near = (np.abs(x - center_x) < radius) & (np.abs(y - center_y) < radius)
    is_inside = inputs.get_inside_mask(boxes) if config.use_inside else is_near
    return is_near & is_inside, np.any(is_near | is_inside, axis=0)


def get_candidate_mask(inputs: LossInputs, boxes: Array, config: YOLOXConfig) -> Array:
    """Return the slots (N, S) that each box prefers: its centre region, or if empty the pool."""
    center_mask, pool_mask = get_center_and_pool_masks(inputs, boxes, config)
    return np.where(center_mask.any(axis=1, keepdims=True), center_mask, pool_mask)


def match_slots(inputs: LossInputs, config: YOLOXConfig) -> Matches:
    """Build each image's cost matrix over its candidate pool, and apply SimOTA to it."""
    parts = []
    for image, valid_mask in enumerate(inputs.valid_mask):
        boxes = inputs.boxes[image, valid_mask]
        center_mask, pool_mask = get_center_and_pool_masks(inputs, boxes, config)
        if not len(pool := np.flatnonzero(pool_mask)):
            continue
        overlap = iou(boxes, inputs.decode_boxes(image, pool))
        t = inputs.gather_logits(image, pool)
        cost = _compute_class_cost(t, inputs.spec).T[inputs.labels[image, valid_mask]]
        cost += OFF_CENTER_COST * ~center_mask[:, pool] - config.iou_cost * np.log(
            overlap + MIN_IOU
        )
        rows, columns = match_simota(cost, overlap, config.top_k)
        parts.append((image, pool[columns], np.flatnonzero(valid_mask)[rows]))
    return concatenate_matches(parts)


def _compute_class_cost(t: Array, spec: Spec) -> Array:
    """Return Σ BCE(p, one-hot) for each slot and class (S, C), where p = √(σ(obj)·σ(cls))."""
    log_p = -(logits.softplus(-t[:, spec.objectness]) + logits.softplus(-t[:, spec.classes])) / 2
    log_q = np.log(np.maximum(-np.expm1(log_p), np.exp(MIN_LOG_PROBABILITY)))  # q = 1 − p
    return log_q - log_q.sum(axis=1, keepdims=True) - np.maximum(log_p, MIN_LOG_PROBABILITY)


def compute_soft_targets(inputs: LossInputs, matches: Matches, config: YOLOXConfig) -> Array:
    """Return each match's target at the true class: its IoU."""
    return terms.paired_overlap(inputs.gather_pairs(matches), inputs.spec, "iou")[0]


def compute_terms(inputs: LossInputs, matches: Matches, config: YOLOXConfig) -> Iterator[Term]:
    """Yield box, cls and optionally l1 for every match, and obj for every slot."""
    spec = inputs.spec
    pairs = inputs.gather_pairs(matches)
    overlap, gradient = terms.paired_overlap(pairs, spec, config.iou_loss)
    if config.square_iou:
        yield Term("box", matches, spec.box, 1 - overlap**2, -2 * overlap[:, None] * gradient)
    else:
        yield Term("box", matches, spec.box, 1 - overlap, -gradient)
    yield Term("cls", matches, spec.classes, *terms.class_bce(pairs, spec, matches.target))
    if config.use_l1:
        target = spec.coder.encode(pairs.boxes, pairs.slots)
        yield Term("l1", matches, spec.box, *terms.l1_loss(pairs.logits[:, spec.box], target))

    target = inputs.get_matched_mask(matches)[..., None].astype(float)
    term = terms.sum_channels(logits.bce, inputs.get_channels(spec.objectness), target)
    yield Term("obj", slice(None), spec.objectness, *term)


def compute_normalizers(
    inputs: LossInputs, matches: Matches, config: YOLOXConfig
) -> dict[str, Any]:
    """Return the number of matches in the batch, or at least 1, as every term's divisor."""
    return dict.fromkeys(YOLOXTerms._fields, max(len(matches.slot), 1))
