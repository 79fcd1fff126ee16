"""`judged.png`: each image with its detections, coloured by what is wrong with them."""

import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yolocheck.probe.candidates import SWAPPED_COLORS, compute_candidate_boxes
from yolocheck.probe.images import render_image
from yolocheck.probe.labels import find_score_errors
from yolocheck.probe.manifest import ProbeImage, ProbeManifest
from yolocheck.probe.matching import build_observations, match_detections, predict_boxes
from yolocheck.probe.transforms import list_correct_pipelines
from yolocheck.probe.verdict import Verdict
from yoloref.validation import Array

_TILE_SIDE = 480
_MARGIN = 16
_LINE_HEIGHT = 22
_COLUMN_COUNT = 3
_MAX_BOX_COUNT = 100
# The colour of each status. `missing` is dashed, and the others differ in lightness too.
_COLORS = {
    "correct": "#00785a",
    "misplaced": "#d01818",
    "wrong class or score": "#b86e00",
    "should not be reported": "#7b1fa2",
    "expected, and missing": "#003c8f",
}
_NMS_KINDS = ("missing", "neighbours", "nms_corners", "nms_centres", "nms_unclamped")


class Mark(NamedTuple):
    """A box to draw: its corners in image pixels, a key of `_COLORS`, and its caption."""

    box: Array
    status: str
    caption: str = ""


def list_marks(
    manifest: ProbeManifest, image: ProbeImage, verdict: Verdict, line_width: float = 0.0
) -> list[Mark]:
    """Compare the detections in `image` with what a correct application reports."""

    def format_caption(row: Array) -> str:
        parts = zip(row[4:], ("g", ".2f"), strict=True)
        return ": ".join(format(value, spec) for value, spec in parts if not np.isnan(value))

    if image.name not in verdict.rows:
        return []
    if not image.boxes:
        rows = verdict.rows[image.name][:_MAX_BOX_COUNT]
        return [Mark(row[:4], "should not be reported", format_caption(row)) for row in rows]
    observations = build_observations(manifest, [image], verdict.rows, line_width)
    prediction = predict_boxes(observations, list_correct_pipelines(manifest)[0])
    order, (indices,) = match_detections(observations, prediction)
    kinds = {fault.kind for fault in verdict.faults}
    marks = []
    for row, index in zip(observations.rows[0], indices, strict=True):
        candidate = manifest.candidates[index]
        if np.isnan(row[0]):
            continue
        if not kinds:
            status = "correct"
        elif index < 0:
            status = "misplaced" if index == -1 else "should not be reported"
        elif candidate.role not in ("object", "neighbor", "diagonal", "other_class"):
            status = "should not be reported"
        elif (
            (order and SWAPPED_COLORS[candidate.color] != candidate.color)
            or abs(row[4] - candidate.class_id) > 0
            or find_score_errors(observations.rows[0, :, 5], np.array(candidate.score))[
                np.argmax(indices == index)
            ]
        ):
            status = "wrong class or score"
        else:
            status = "correct"
        marks.append(Mark(row[:4], status, format_caption(row)))
    # A correct NMS may remove a neighbour, so one counts as missing only if NMS is at fault.
    roles = ["object", "neighbor", "diagonal"] if kinds.intersection(_NMS_KINDS) else ["object"]
    rectangles = np.array(image.boxes, float)[list(SWAPPED_COLORS) if order else slice(None)]
    for index, box in enumerate(compute_candidate_boxes(manifest.candidates, rectangles)):
        if kinds and manifest.candidates[index].role in roles and index not in indices:
            marks.append(Mark(box, "expected, and missing"))
    return marks


def _draw_box(draw: ImageDraw.ImageDraw, corners: Array, status: str) -> None:
    x1, y1, x2, y2 = corners
    if status != "expected, and missing":
        draw.rectangle((x1, y1, x2, y2), outline=_COLORS[status], width=2)
        return
    for x in np.arange(x1, x2, 8):
        for y in y1, y2:
            draw.line((x, y, min(x + 4, x2), y), _COLORS[status], 2)
    for y in np.arange(y1, y2, 8):
        for x in x1, x2:
            draw.line((x, y, x, min(y + 4, y2)), _COLORS[status], 2)


def _draw_tile(image: ProbeImage, marks: list[Mark], font: ImageFont.FreeTypeFont) -> Image.Image:
    scale = _TILE_SIDE / max(image.size)
    size = [round(side * scale) for side in image.size]
    boxes = (np.reshape(image.boxes, (-1, 4)) * scale).round().astype(int).tolist()
    pixels = render_image(image._replace(size=(size[0], size[1]), boxes=boxes))
    tile = Image.blend(pixels, Image.new("RGB", pixels.size, "white"), 0.72)
    draw = ImageDraw.Draw(tile)
    captions: list[tuple[tuple[float, float, float, float], Mark]] = []
    for mark in marks:
        corners = np.sort((mark.box * scale).clip(-9, _TILE_SIDE + 9).reshape(2, 2), axis=0).ravel()
        _draw_box(draw, corners, mark.status)
        width = draw.textlength(mark.caption, font) + 3
        x, y = corners[0], corners[1]
        # Move a caption down until it covers no other.
        while any(abs(y - b[1]) < 13 and x < b[2] and b[0] < x + width for b, _ in captions):
            y += 4
        captions += [((x, y, x + width, y + 12), mark)] if mark.caption else []
    for box, mark in captions:
        draw.rectangle(box, _COLORS[mark.status])
        draw.text((box[0] + 2, box[1] - 1), mark.caption, "white", font)
    return tile


def save_plot(manifest: ProbeManifest, verdict: Verdict, line_width: float, path: Path) -> None:
    """Write the verdict, a legend, and each image with its marked detections to `path`."""
    font, small_font = (ImageFont.load_default(size) for size in (16, 11))
    assert isinstance(small_font, ImageFont.FreeTypeFont)
    step = _TILE_SIDE + _MARGIN
    lines = [f"Fault: {fault}".replace("×", "x").replace("−", "-") for fault in verdict.faults]
    lines = [part for line in lines or ["Verified"] for part in textwrap.wrap(line, 180)]
    images = sorted(manifest.images, key=lambda image: image.size[1] / image.size[0])
    tiles = []
    for image in images:
        marks = list_marks(manifest, image, verdict, line_width)
        error_count = sum(mark.status != "correct" for mark in marks)
        title = f"{image.name}, {image.size[0]}x{image.size[1]}: "
        if image.name in verdict.rows:
            title += f"{len(verdict.rows[image.name])} boxes, {error_count} marked"
        else:
            title += "no results"
        tiles.append((title, _draw_tile(image, marks, small_font)))
    rows = [tiles[start : start + _COLUMN_COUNT] for start in range(0, len(tiles), _COLUMN_COUNT)]
    heights = [max(tile.height for _, tile in row) + _LINE_HEIGHT + _MARGIN for row in rows]
    top = _MARGIN + _LINE_HEIGHT * len(lines) + 6
    size = (_COLUMN_COUNT * step + _MARGIN, top + _LINE_HEIGHT + _MARGIN + sum(heights))
    figure = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(figure)
    for index, line in enumerate(lines):
        color = _COLORS["misplaced" if verdict.faults else "correct"]
        draw.text((_MARGIN, _MARGIN + index * _LINE_HEIGHT), line, color, font)
    x: float = _MARGIN
    for status in _COLORS:
        _draw_box(draw, np.array([x, top + 2, x + 28, top + 18]), status)
        draw.text((x + 34, top), status, "black", font)
        x += draw.textlength(status, font) + 60
    draw.text((x, top), "Captions: class index and score", "black", font)
    top += _LINE_HEIGHT + _MARGIN
    for row, height in zip(rows, heights, strict=True):
        for column, (title, tile) in enumerate(row):
            draw.text((_MARGIN + column * step, top), title, "black", font)
            figure.paste(tile, (_MARGIN + column * step, top + _LINE_HEIGHT))
        top += height
    figure.save(path, compress_level=1)
