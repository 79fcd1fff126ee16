"""Reading boxes from a probe image on which an application has drawn rectangles."""

import io
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, JpegImagePlugin

from yolocheck.probe.candidates import BACKGROUND_LEVEL
from yolocheck.probe.images import (
    RGB_COLORS,
    get_stored_image,
    locate_rectangles,
    register_canvas,
    render_image,
)
from yolocheck.probe.manifest import ProbeError, ProbeImage
from yoloref.validation import Array

_MIN_CHANGE = 12  # In grey levels; above the noise of JPEG.
_MAX_PIXEL_COUNT = 64 * 10**6
_MAX_LINE_COUNT = 120  # In each direction. The model has fewer candidates than half of this.


def read_drawn_boxes(path: Path, image: ProbeImage) -> tuple[Array, float]:
    """Return the corners (D, 4) of the rectangles drawn in `path`, and the width of their lines.

    Both are in the pixels of `image`, of which `path` may be a resized or padded copy.
    """
    with Image.open(path) as file:
        if file.width * file.height > _MAX_PIXEL_COUNT:
            raise ProbeError(f"{path}: has more than the limit of {_MAX_PIXEL_COUNT} pixels")
        canvas = file.convert("RGB")
    gain = np.ones(4)
    offset = np.zeros(4)
    views = [image] if image.orientation == 1 else [image, get_stored_image(image)]
    views = [view for view in views if tuple(view.size) == canvas.size]
    is_resized = not views
    if is_resized and image.boxes:
        if not (rectangles := locate_rectangles(np.asarray(canvas))):
            raise ProbeError(f"{path}: has the size {canvas.size}, and does not show {image.name}")
        image, (gain, offset) = register_canvas(image, rectangles)
    if is_resized:
        boxes = (np.reshape(image.boxes, (-1, 4)) * gain + offset).round().astype(int)
        views = [image._replace(size=canvas.size, boxes=boxes.tolist())]
    changes = min(
        (_compute_changes(canvas, file, view, is_resized) for view in views), key=np.count_nonzero
    )
    fills = [changes[y1:y2, x1:x2].astype(bool).mean() for x1, y1, x2, y2 in views[0].boxes]
    if image.name == "square.png" and np.median(fills) > 0.9:
        raise ProbeError(
            f"{path}: the boxes are filled, which hides their lines; draw outlines only"
        )
    boxes, line_width = find_rectangles(changes)
    return (boxes - offset) / gain, (line_width + 2 * is_resized) / gain.min()


def _compute_changes(
    canvas: Image.Image, file: Image.Image, view: ProbeImage, is_resized: bool
) -> Array:
    """Return (H, W): how far each pixel of `canvas`, read from `file`, is from that of `view`."""
    reference = render_image(view)
    colors = RGB_COLORS
    if view.boxes:  # An application may save RGB as BGR, whatever it gives to the model.
        x1, y1, x2, y2 = view.boxes[0]
        red, _, blue = np.asarray(canvas.crop((x1, y1, x2, y2))).mean(axis=(0, 1))
        if blue > red + 60:
            reference = Image.merge("RGB", reference.split()[::-1])
            colors = colors[:, ::-1]
    if isinstance(file, JpegImagePlugin.JpegImageFile):  # The same compression errors cancel.
        buffer = io.BytesIO()
        sampling = JpegImagePlugin.get_sampling(file)
        reference.save(buffer, "JPEG", qtables=file.quantization, subsampling=sampling)
        reference = Image.open(buffer)
    red, green, blue = ImageChops.difference(canvas, reference).split()
    changes = np.array(ImageChops.lighter(ImageChops.lighter(red, green), blue))
    for box, color in zip(view.boxes * is_resized, colors - BACKGROUND_LEVEL, strict=False):
        # Resizing mixes the two colours at a rectangle's edge.
        x1, y1, x2, y2 = np.add(box, (-3, -3, 3, 3)).clip(0)
        values = np.asarray(canvas)[y1:y2, x1:x2].astype(np.float32) - BACKGROUND_LEVEL
        mixture = (values @ color / (color @ color)).clip(-0.1, 1.1)[..., None] * color
        distances = np.abs(values - mixture).max(axis=2).clip(0, 255)
        changes[y1:y2, x1:x2] = np.minimum(changes[y1:y2, x1:x2], distances)
    changes[changes <= _MIN_CHANGE] = 0
    return changes


def _find_vertical_lines(changes: Array, radius: int, min_length: int) -> Array:
    """Return a mask of the long vertical lines that are thinner than `radius`.

    A line is changed more than the pixels on both its sides, unlike a filled area or its edge.
    """
    rows, columns = np.nonzero(changes)
    values = changes[rows, columns].astype(np.int16)
    padded = np.pad(changes, ((0, 0), (radius, radius)))
    sides = np.maximum(padded[rows, columns], padded[rows, columns + 2 * radius])
    is_ridge = values > sides + _MIN_CHANGE
    # In column-major order, a run of consecutive rows is a run of consecutive numbers.
    stride = len(changes) + 1
    positions = np.sort(columns[is_ridge] * stride + rows[is_ridge])
    run_ids = np.cumsum(np.diff(positions, prepend=-2) > 1)
    columns, rows = np.divmod(positions[np.bincount(run_ids)[run_ids] >= min_length], stride)
    mask = np.zeros(changes.shape, bool)
    mask[rows, columns] = True
    return mask


def _list_line_centers(mask: Array) -> Array:
    """Return (L, 2): the centre and the width of each vertical line, the longest lines first."""
    edges = np.diff(mask[::2].astype(np.int8), prepend=0, append=0, axis=1)
    pairs = np.column_stack([np.nonzero(edges == 1)[1], np.nonzero(edges == -1)[1]])
    pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    lines: list[tuple[float, float]] = []
    for start, stop in pairs[np.argsort(-counts, kind="stable")][: (counts > 3).sum()]:
        center = (start + stop - 1) / 2
        if all(abs(center - other) > 1 for other, _ in lines):
            lines.append((center, stop - start))
        if len(lines) == _MAX_LINE_COUNT:
            break
    return np.reshape(lines, (-1, 2))


def _sample_columns(mask: Array, columns: Array) -> Array:
    """Return (L, H): the rows in which `mask` is set at or beside each of `columns`."""
    neighbors = (columns[:, None] + (-1, 0, 1)).clip(0, mask.shape[1] - 1)
    return np.asarray(mask[:, neighbors].any(axis=2).T)


def find_rectangles(changes: Array) -> tuple[Array, float]:
    """Return the corners (D, 4) of the outlined rectangles in `changes` (H, W), and the line width.

    Captions cover tops, so a rectangle is recognised by its two lower corners. Its top is where
    its sides end.
    """
    min_length = max(10, max(changes.shape) // 150)
    lines = _list_line_centers(_find_vertical_lines(changes, min_length + 2, 3 * min_length))
    if len(lines) < 2:
        return np.zeros((0, 4)), 1.0
    line_width = float(np.median(lines[: max(2, len(lines) // 2), 1]))
    radius = int(line_width) + 2
    coordinates = []
    ridges = []
    changed = []
    for plane in changes, changes.T:
        mask = _find_vertical_lines(plane, radius, min_length)
        coordinates.append(np.unique(_list_line_centers(mask)[:, 0].round().astype(int)))
        ridges.append(_sample_columns(mask, coordinates[-1]))
        changed.append(_sample_columns(plane > 0, coordinates[-1]))
    xs, ys = coordinates

    def compute_coverage(line: Array, start: int, stop: int) -> float:
        return float(line[max(start, 0) : max(stop, 0)].sum() / (stop - start))

    def list_corners(row: int, direction: int) -> Iterator[int]:
        """Yield the columns at which a line comes down to `row` and turns in `direction`."""
        y = ys[row]
        for column in np.flatnonzero(changed[0][:, y]):
            x = xs[column]
            inside = sorted((x, x + direction * 2 * min_length))
            outside = sorted((x - direction * radius, x - direction * (radius + min_length)))
            if (
                compute_coverage(changed[1][row], *inside) > 0.9
                and compute_coverage(changed[0][column], y - 2 * min_length, y) > 0.9
                and compute_coverage(ridges[1][row], *outside) < 0.7
                and compute_coverage(ridges[0][column], y + radius, y + radius + min_length) < 0.7
            ):
                yield int(column)

    def find_side_top(column: int, y: int) -> tuple[int, int]:
        """Return where the side ends as a line, and where everything that is drawn over it does."""
        gaps = np.flatnonzero(np.convolve(~changed[0][column, :y], np.ones(3), "same") == 3)
        limit = gaps[-1] + 2 if len(gaps) else 0
        rows = np.append(limit + np.flatnonzero(ridges[0][column, limit:y]), y)
        breaks = np.flatnonzero(np.diff(rows) > 7 * min_length)
        return int(rows[breaks[-1] + 1 if len(breaks) else 0]), int(limit)

    boxes: list[tuple[int, int, int, int]] = []
    for row, y2 in enumerate(ys):
        pairs = product(list(list_corners(row, 1)), list(list_corners(row, -1)))
        for left, right in sorted(pairs, key=lambda pair: pair[0] - pair[1]):
            x1, x2 = xs[left], xs[right]
            if x2 - x1 < 2 * min_length or compute_coverage(changed[1][row], x1, x2) < 0.97:
                continue
            tops, limits = zip(
                *(find_side_top(column, y2) for column in (left, right)), strict=True
            )
            y1 = max(min(tops) - radius // 2, *limits)
            if y2 - y1 < 2 * min_length or compute_coverage(ridges[1][row], x1, x2) < 0.5:
                continue
            has_sides = min(compute_coverage(ridges[0][c], y1, y2) for c in (left, right)) > 0.4
            # A blurred line has several centres, and a caption may split a line in two.
            is_new = not any(
                abs(y2 - box[3]) <= radius and box[0] - radius <= x1 and x2 <= box[2] + radius
                for box in boxes
            )
            if has_sides and is_new:
                boxes.append((x1, y1, x2, y2))
    corners = np.reshape(boxes, (-1, 4)).astype(float)
    # The strokes of large letters form rectangles too, which are much lower than the others.
    heights = corners[:, 3] - corners[:, 1]
    min_height = 0.25 * np.median(np.sort(heights)[-6:]) if boxes else 0
    return corners[heights > min_height], line_width
