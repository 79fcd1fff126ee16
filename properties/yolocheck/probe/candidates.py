"""The synthetic detections that a probe model outputs for the rectangles in its input."""

from typing import NamedTuple

import numpy as np

from yolocheck.probe.layouts import LAYOUTS, build_slot_table
from yoloref.validation import Array

HIGH_LEVEL = 224
LOW_LEVEL = 32
BACKGROUND_LEVEL = 128
# Which of red, green and blue are at HIGH_LEVEL. An image has one rectangle of each colour.
COLORS = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1))
SWAPPED_COLORS = (2, 1, 0, 5, 4, 3)  # The index of each colour after red and blue are swapped.
# The roles of the candidates that appear only if the input has that fault.
SENTINELS = ("scrambled", "normalised", "too_large", "too_small", "padding")


class Candidate(NamedTuple):
    """A box that the model derives from one rectangle.

    Attributes:
        role: `object`, the rectangle itself; `neighbor` and `diagonal`, which NMS must keep;
            `duplicate`, which it must remove; `other_class`, the same box in another class;
            `low_score`, which a score threshold must remove; or one of `SENTINELS`.
        color: The rectangle's index in `COLORS`.
        class_id: The class index.
        score: Objectness × class score.
        shift: The offset of the centre in x and y, as fractions of the rectangle's size.
        scale: The size, as a fraction of the rectangle's.
        objectness: 1 in layouts that have none.
        slot: The index along the output's slot axis. Raw heads choose the cell at run time.
        stride: The stride of the head that outputs the box.
    """

    role: str
    color: int
    class_id: int
    score: float
    shift: tuple[float, float] = (0.0, 0.0)
    scale: float = 1.0
    objectness: float = 1.0
    slot: int = 0
    stride: int = 8


def compute_candidate_boxes(candidates: list[Candidate], rectangles: Array) -> Array:
    """Return the corners (..., N, 4) of N `candidates`, given each colour's (..., 6, 4)."""
    boxes = rectangles[..., [candidate.color for candidate in candidates], :]
    sizes = boxes[..., 2:] - boxes[..., :2]
    centers = boxes[..., :2] + sizes * (0.5 + np.array([c.shift for c in candidates]))
    half_sizes = sizes * np.array([[c.scale / 2] for c in candidates])
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)


def compute_ious(boxes: Array, min_side: float = 0.0) -> Array:
    """Return the IoUs (..., N, N) of corners (..., N, 4); `min_side` clamps the overlap's sides."""
    first, second = boxes[..., None, :], boxes[..., None, :, :]
    xy_max = np.minimum(first[..., 2:], second[..., 2:])
    sides = (xy_max - np.maximum(first[..., :2], second[..., :2])).clip(min_side)
    overlaps = sides[..., 0] * sides[..., 1]
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)
    unions = areas[..., None] + areas[..., None, :] - overlaps
    return np.asarray(overlaps / np.where(unions == 0, np.inf, unions))


def _assign_class_ids(keys: list[int | str], class_count: int) -> dict[int | str, int]:
    """Spread `keys` over all classes, so that the first and the last class are both used."""
    if class_count < len(keys):
        return {key: (key if isinstance(key, int) else 1) % class_count for key in keys}
    class_ids = np.linspace(0, class_count - 1, len(keys)).round().astype(int).tolist()
    return dict(zip(keys, class_ids, strict=True))


def _assign_slots(candidates: list[Candidate], slots: Array, strides: Array) -> list[Candidate]:
    return [
        candidate._replace(slot=int(slot), stride=int(strides[slot % len(strides)]))
        for candidate, slot in zip(candidates, slots, strict=False)
    ]


def _spread_slots(count: int, slot_count: int) -> Array:
    """Return `count` slots from the first to the last, in an order unrelated to the scores."""
    return np.random.default_rng(1).permutation(np.linspace(0, slot_count - 1, count).astype(int))


def build_candidates(
    layout_name: str, input_size: tuple[int, int], class_count: int, slot_count: int
) -> list[Candidate]:
    """Return the candidates of a new probe, with the sentinels last."""
    layout = LAYOUTS[layout_name]
    keys: list[int | str] = [0, "other_class", 1, *SENTINELS[:2], 2, *SENTINELS[2:4], 3]
    class_ids = _assign_class_ids([*keys, SENTINELS[4], 4, "low_score", 5], class_count)
    scores = (0.94, 0.93, 0.91, 0.89, 0.87, 0.80)
    # IoUs of 0.18, 0.18, 0.29, 0.18, 0.30 and 0.38. They differ between the colours that a channel
    # swap exchanges, so that boxes alone show it. The fifth has another size: its IoU rises to
    # 0.53 if NMS takes centres for corners. No two boxes share an edge, so drawn ones separate.
    shifts = ((0.66, 0.1), (0.66, 0.1), (0.5, 0.1), (0.66, 0.1), (0.27, 0.27), (0.39, 0.1))
    candidates = []
    for color, (score, shift) in enumerate(zip(scores, shifts, strict=True)):
        base = Candidate("object", color, class_ids[color], score, stride=(32, 16, 8)[color % 3])
        neighbor = base._replace(role="neighbor", score=score - 0.03, shift=shift)
        stride = (16, 8, 32)[color % 3]
        candidates += [base, neighbor._replace(scale=0.73 if color == 4 else 1.0, stride=stride)]
        if layout.box_coding != "corners":
            # An IoU of 0.83, on both sides, so that an NMS that averages boxes moves none.
            duplicate = base._replace(role="duplicate", score=score - 0.06, stride=16)
            candidates += [duplicate._replace(shift=(0.07 * s, 0.025 * s)) for s in (1, -1)]
    # If the overlap's sides are not clamped at 0, this box has an IoU of 1 with the rectangle.
    candidates.append(Candidate("diagonal", 1, class_ids[1], 0.84, (-2.0, 2.0)))
    if class_count > 1:
        candidates.append(Candidate("other_class", 0, class_ids["other_class"], 0.85, stride=16))
    if layout.box_coding == "corners":
        candidates.sort(key=lambda candidate: -candidate.score)
    offsets = ((-0.2, -0.2), (-0.2, 0.2), (-0.2, -0.2), (-0.2, 0.2), (-0.2, -0.2))
    sentinels = [
        Candidate(role, color, class_ids[role], 0.97, offset, 0.45)
        for role, color, offset in zip(SENTINELS, (4, 0, 3, 5, 1), offsets, strict=True)
    ]
    if layout.has_objectness:
        candidates = _vary_objectness(candidates, class_ids["low_score"], class_count)
        sentinels = [sentinel._replace(objectness=0.98) for sentinel in sentinels]
    candidates += sentinels
    if layout.has_raw_heads:
        return candidates
    slots = np.arange(len(candidates))
    if layout.box_coding != "corners":
        slots = _spread_slots(len(candidates), slot_count)
        # Applications that skip the first or the last slot must lose an object.
        roles = [candidate.role for candidate in candidates]
        objects = np.flatnonzero(np.isin(roles, "object"))
        for index, slot in (objects[1], slots.min()), (objects[2], slots.max()):
            slots[slots == slot] = slots[index]
            slots[index] = slot
    strides = build_slot_table(input_size, layout.anchor_count, (8, 16, 32, 64))[:, 2]
    return _assign_slots(candidates, slots, strides)


def _vary_objectness(
    candidates: list[Candidate], low_score_class: int, class_count: int
) -> list[Candidate]:
    """Split each score into two factors, of which neither alone gives the right boxes."""
    low_score = Candidate("low_score", 1, low_score_class, 0.018, (-0.2, 0.2), 0.4, 0.02, stride=16)
    if class_count == 1:  # YOLOv5 does not train the score of a single class.
        return [*(c._replace(objectness=c.score) for c in candidates), low_score]
    varied = []
    for candidate in candidates:
        objectness = candidate.score + 0.4 * (1 - candidate.score)
        if candidate.role == "duplicate" and candidate.color in (3, 4):
            objectness = 0.99 if candidate.color == 3 else candidate.score / 0.99
        varied.append(candidate._replace(objectness=objectness))
    return [*varied, low_score, low_score._replace(color=4, objectness=0.9)]


def build_format_1_candidates(layout_name: str, side: int, class_count: int) -> list[Candidate]:
    """Return the candidates of a probe of format 1, whose manifest does not list them.

    Its sentinels are not derived from a rectangle, so only their classes identify them.
    """
    layout = LAYOUTS[layout_name]
    keys: list[int | str] = [0, "other_class", 1, SENTINELS[0], 2, SENTINELS[1], 3, SENTINELS[2]]
    class_ids = _assign_class_ids([*keys, 4, SENTINELS[3], "low_score", 5], class_count)
    objectness = 0.97 if layout.has_objectness else 1.0
    objects = [
        Candidate("object", color, class_ids[color], 0.94, objectness=objectness)
        for color in range(len(COLORS))
    ]
    candidates = [
        *objects,
        *(c._replace(role="neighbor", score=0.86, shift=(0.54, 0)) for c in objects),
        objects[0]._replace(role="diagonal", score=0.84, shift=(2, 2)),
        objects[0]._replace(role="other_class", score=0.82, class_id=class_ids["other_class"]),
    ]
    if layout.box_coding != "corners":
        candidates += [
            c._replace(role="duplicate", score=0.78, shift=(shift, 0))
            for c in objects
            for shift in (0.09, -0.09)
        ]
    if layout.has_objectness:
        score = 0.02 * 0.9 / objectness
        candidates += [Candidate("low_score", 1, class_ids["low_score"], score, (0.9, 0), 1, 0.02)]
    strides = build_slot_table((side, side), layout.anchor_count)[:, 2]
    slots = _spread_slots(len(candidates) + 1, len(strides))
    sentinels = [Candidate(role, 0, class_ids[role], 0.9, scale=0) for role in SENTINELS[:4]]
    return _assign_slots(candidates, slots, strides) + sentinels
