"""YOLOv5: anchors assigned by side ratio, in neighbouring cells too. See docs/families.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from yoloref import logits, terms
from yoloref.config import BOOLEANS, Config
from yoloref.families.yolov3 import validate_anchor_spec
from yoloref.inputs import LossInputs
from yoloref.matchers import Matches, match_ratio
from yoloref.spec import HeadSpec, Spec
from yoloref.terms import Term
from yoloref.validation import IOU_KINDS, Array

NOMINAL_SIDE = 640  # The image side, in pixels, that the default weights were tuned for.


class YOLOv5Terms(NamedTuple):
    """Each image's contribution to the weighted terms of the batch, as arrays or tensors (B,)."""

    box: Any
    obj: Any
    cls: Any

    @property
    def total(self) -> Any:
        return sum(self)


@dataclass(frozen=True, kw_only=True)
class YOLOv5Config(Config):
    """The options of the YOLOv5 loss. docs/families.md gives the formula of each."""

    family = "yolov5"
    Terms = YOLOv5Terms

    anchor_ratio: float = 4.0  # Anchors whose sides differ by less than this factor are assigned.
    neighbor_cells: bool = True
    iou_loss: Literal["iou", "giou", "diou", "ciou"] = "ciou"
    iou_epsilon: float = 1e-7  # Added to the denominators of `iou_loss`, with boxes in cells.
    label_smoothing: float = 0.0  # The class targets are 1 − e/2 and e/2.
    box_weight: float = 0.05
    obj_weight: float = 1.0
    cls_weight: float = 0.5
    head_weights: Sequence[float] | None = None  # For objectness. None chooses them by stride.
    scale_weights: bool = True  # Scale the weights by head count, class count and image size.
    batch_factor: bool = True  # Multiply the loss by the batch size.

    def __post_init__(self) -> None:
        flags = dict.fromkeys(["neighbor_cells", "scale_weights", "batch_factor"], BOOLEANS)
        self._validate_choices({"iou_loss": IOU_KINDS, **flags})
        self._validate_weights("head_weights")
        self._validate_floats(["anchor_ratio"], 1)
        self._validate_floats(["label_smoothing", "iou_epsilon"], 0, 1)

    def validate_spec(self, spec: Spec) -> None:
        validate_anchor_spec(spec, self)
        if self.head_weights is None and len(spec.heads) > 5:
            raise ValueError(f"give head_weights for {len(spec.heads)} heads: YOLOv5 has 5 at most")

    def build_spec(self, heads: HeadSpec) -> HeadSpec:
        return replace(heads, scale_x_y=2, size_decode="bounded")

    def get_term_weights(self, head_index: int, spec: Spec) -> YOLOv5Terms:
        head_count = len(spec.heads)
        defaults = (4, 1, 0.4) if head_count == 3 else (4, 1, 0.25, 0.06, 0.02)  # Finest first.
        rank = sorted(range(head_count), key=spec.strides.__getitem__).index(head_index)
        head_weight = self.head_weights[head_index] if self.head_weights else defaults[rank]
        obj = self.obj_weight * head_weight
        cls = self.cls_weight * (spec.num_classes > 1)
        if not self.scale_weights:
            return YOLOv5Terms(self.box_weight, obj, cls)
        weights = self.box_weight, obj, cls * spec.num_classes / 80
        return YOLOv5Terms(*(3 / head_count * weight for weight in weights))


def match_slots(inputs: LossInputs, config: YOLOv5Config) -> Matches:
    """Return the centres' own cells, then the neighbours to the left, above, right and below."""
    image, gt_index = np.nonzero(inputs.valid_mask)
    xy_min, xy_max = np.split(inputs.boxes[image, gt_index, None], 2, axis=-1)
    anchors = inputs.anchors
    anchor_sizes = np.array(inputs.spec.anchors)[anchors.anchor_index]
    anchor_mask = match_ratio(xy_max - xy_min, anchor_sizes, config.anchor_ratio)

    center = (xy_min + xy_max) / 2 / anchors.stride  # (N, K, 2), in cells.
    candidates = [(anchor_mask, center)]
    border_distances = (-1, center), (1, anchors.grid_size - center)
    for sign, distance in border_distances if config.neighbor_cells else ():
        has_neighbor = (distance % 1 < 0.5) & (distance > 1)
        for axis, step in enumerate(sign * np.eye(2) / 2):
            candidates.append((anchor_mask & has_neighbor[..., axis], center + step))
    mask, positions = map(np.stack, zip(*candidates, strict=True))
    slots = anchors.get_slot_indices(np.clip(np.floor(positions), 0, anchors.grid_size - 1))
    rows = np.nonzero(mask)[1]
    return Matches(image[rows], slots[mask], gt_index[rows], np.ones(len(rows)))


def compute_soft_targets(inputs: LossInputs, matches: Matches, config: YOLOv5Config) -> Array:
    """Return the objectness target of each match: its IoU, clipped at 0."""
    pairs = inputs.gather_pairs(matches)
    return terms.paired_overlap(pairs, inputs.spec, config.iou_loss, config.iou_epsilon)[0].clip(0)


def compute_terms(inputs: LossInputs, matches: Matches, config: YOLOv5Config) -> Iterator[Term]:
    """Yield box and cls for every match, and obj against the target of each slot's last match."""
    spec = inputs.spec
    pairs = inputs.gather_pairs(matches)
    term = terms.iou_loss(pairs, spec, config.iou_loss, config.iou_epsilon)
    yield Term("box", matches, spec.box, *term)
    negative = config.label_smoothing / 2
    yield Term("cls", matches, spec.classes, *terms.class_bce(pairs, spec, 1 - negative, negative))

    last = inputs.keep_last_matches(matches)
    target = np.zeros((*inputs.shape[:2], 1))
    target[last.image, last.slot, 0] = last.target
    term = terms.sum_channels(logits.bce, inputs.get_channels(spec.objectness), target)
    yield Term("obj", slice(None), spec.objectness, *term)


def compute_normalizers(
    inputs: LossInputs, matches: Matches, config: YOLOv5Config
) -> dict[str, Any]:
    """Return the divisors that make each term a mean within its head."""
    batch_size = inputs.shape[0]
    match_counts = np.bincount(inputs.slots.head[matches.slot], minlength=len(inputs.raw)).clip(1)
    scale = (inputs.image_wh.max() / NOMINAL_SIDE) ** 2 if config.scale_weights else 1
    factor = batch_size if config.batch_factor else 1
    return {
        "box": match_counts / factor,
        "obj": batch_size * np.diff(inputs.head_starts) / scale / factor,
        "cls": match_counts * inputs.spec.num_classes / factor,
    }
