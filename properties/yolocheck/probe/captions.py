"""Turning a sequence of drawing calls into boxes with captions."""

import re
from typing import Any, NamedTuple

import numpy as np

# Text that describes the frame, and not a box.
_STATUS_PATTERN = re.compile(r"fps|\d\s*ms\b|\btime\b|\b(frame|count|total|objects)\b", re.I)


class Rectangle(NamedTuple):
    """A drawn rectangle. `canvas_rectangles` locates the probe image in a resized canvas."""

    box: list[float]
    is_filled: bool
    canvas_rectangles: list[list[int]] | None = None


class Text(NamedTuple):
    """A drawn text, and the corners of its extent."""

    text: str
    box: list[float]


def _is_caption_frame(rectangle: Rectangle, texts: list[Text]) -> bool:
    """Return whether `rectangle` is drawn closely around one of `texts`."""
    corners = np.sort(np.reshape(rectangle.box, (2, 2)), axis=0).ravel()
    width, height = corners[2:] - corners[:2]
    return width > 2 * height and any(
        (np.abs(corners - text.box) < text.box[3] - text.box[1] + 2).all() for text in texts
    )


def _select_boxes(events: list[Rectangle | Text]) -> list[Rectangle]:
    """Return the rectangles that are detections, each once."""
    # Filled rectangles are captions' backgrounds or tints, unless nothing is outlined.
    has_outlines = any(isinstance(e, Rectangle) and not e.is_filled for e in events)
    boxes: list[Rectangle] = []
    previous = None
    for index, event in enumerate(events):
        if isinstance(event, Text):
            previous = None
            continue
        texts = [e for e in events[max(index - 2, 0) : index + 3] if isinstance(e, Text)]
        if (event.is_filled and has_outlines) or _is_caption_frame(event, texts):
            continue
        # A thick or two-coloured outline is drawn as several concentric ones.
        steps = np.subtract(event.box, previous.box) * (1, 1, -1, -1) if previous else None
        if steps is None or np.ptp(steps) > 0.01 or abs(steps[0]) > 2:
            boxes.append(event)
        previous = event
    return boxes


def pair_captions(events: list[Rectangle | Text]) -> list[dict[str, Any]]:
    """Return the boxes among the drawing `events` of one image, each with its caption."""
    boxes = _select_boxes(events)
    texts = [e for e in events if isinstance(e, Text) and not _STATUS_PATTERN.search(e.text)]
    groups: list[list[Text]] = [[] for _ in boxes]
    if boxes and len(texts) % len(boxes) == 0:
        count = len(texts) // len(boxes)
        groups = [texts[index * count : (index + 1) * count] for index in range(len(boxes))]
    elif boxes:  # Each box takes the closest text that is left.
        corners = np.array([box.box[:2] for box in boxes])
        origins = np.array([text.box[:2] for text in texts])
        is_free = np.ones(len(texts), bool)
        for group, corner in zip(groups[: len(texts)], corners, strict=False):
            index = np.where(is_free, np.abs(origins - corner).sum(axis=1), np.inf).argmin()
            group.append(texts[index])
            is_free[index] = False
    drawings = []
    for box, group in zip(boxes, groups, strict=True):
        drawing = {"box": box.box, "caption": " ".join(dict.fromkeys(t.text for t in group))}
        if box.canvas_rectangles:
            drawing["canvas_rectangles"] = box.canvas_rectangles
        drawings.append(drawing)
    # A script that draws one image several times, as in a loop, repeats the whole sequence.
    periods = range(3, len(drawings) // 2 + 1)
    period = next(
        (n for n in periods if drawings[n] == drawings[0] and drawings[n:] == drawings[:-n]), None
    )
    return drawings[:period]
