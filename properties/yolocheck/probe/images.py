"""The probe's images: six coloured rectangles on grey, in several sizes and aspect ratios."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from yolocheck.probe.candidates import (
    BACKGROUND_LEVEL,
    COLORS,
    HIGH_LEVEL,
    LOW_LEVEL,
    SWAPPED_COLORS,
    Candidate,
    compute_candidate_boxes,
    compute_ious,
)
from yolocheck.probe.layouts import BIN_COUNT, LAYOUTS, STRIDES, ModelSpec
from yolocheck.probe.manifest import ProbeError, ProbeImage
from yoloref.validation import Array

RGB_COLORS = np.where(COLORS, HIGH_LEVEL, LOW_LEVEL)
# For each EXIF orientation, the transposition from the upright to the stored image.
_STORAGE_TRANSPOSITIONS = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90}
_MAX_SIDE_FRACTION = 0.275  # No rectangle's side exceeds this fraction of its image's.


def plan_images(spec: ModelSpec, candidates: list[Candidate]) -> list[ProbeImage]:
    """Return the images for the model `spec`, which outputs `candidates`.

    The first four scale to whole input pixels with even padding, and are large enough for an
    offset of one input pixel to exceed the rounding of boxes to whole image pixels.
    """
    unit = min(6 * max(spec.input_size), 6144) // 16
    shapes = {
        "square.png": (12 * unit, 12 * unit, 1),
        "wide.png": (16 * unit, 9 * unit, 1),
        "tall.png": (10 * unit, 16 * unit, 1),
        "strip.png": (16 * unit, 5 * unit, 1),
        "odd.png": (1021, 683, 1),
        "tiny.png": (61, 47, 1),
        "turned.jpg": (1200, 1600, 6),
        "upside-down.jpg": (1600, 1200, 3),
    }
    layout = LAYOUTS[spec.layout]
    max_side = np.inf  # The longest side, in input pixels, that the finest head can code.
    if layout.has_raw_heads:  # Their rectangles are so close that they would share cells.
        del shapes["strip.png"], shapes["tiny.png"]
    if layout.box_coding == "distribution":
        max_side = 2 * (BIN_COUNT - 2) * STRIDES[0]
    elif layout.box_coding == "anchor" and spec.outputs[0].has_logits:
        max_side = 3.9 * min(spec.anchors[4:])
    scale = min(1, max_side / (_MAX_SIDE_FRACTION * max(spec.input_size)))
    generator = np.random.default_rng(0)

    def compute_overlap(rectangles: list[list[int]]) -> float:
        """The diagonal candidate lies among other rectangles, and must resemble none of them."""
        ious = compute_ious(compute_candidate_boxes(candidates, np.array(rectangles, float)))
        return float(np.sort(ious[[c.role for c in candidates].index("diagonal")])[-2])

    images = [
        ProbeImage(
            name,
            (width, height),
            orientation,
            min(
                (_plan_boxes(width, height, scale, generator) for _ in range(12)),
                key=compute_overlap,
            ),
        )
        for name, (width, height, orientation) in shapes.items()
    ]
    if layout.has_raw_heads:
        _validate_cell_size(images, spec)
    return [*images, ProbeImage("empty.png", (800, 600), 1, [])]


def _validate_cell_size(images: list[ProbeImage], spec: ModelSpec) -> None:
    """A distribution codes only distances from a point inside the box."""
    min_side = STRIDES[-1] if LAYOUTS[spec.layout].box_coding == "distribution" else STRIDES[0]
    for image in images:
        boxes = np.array(image.boxes) * min(np.divide(spec.input_size, image.size))
        if min(spec.input_size) < 320 or (boxes[:, 2:] - boxes[:, :2]).min() < min_side:
            raise ProbeError(
                f"layout {spec.layout} cannot code the probe's boxes at an input of "
                "{}x{}; use sides from 320 to 1280 that are closer to equal".format(
                    *spec.input_size
                )
            )


def _plan_boxes(
    width: int, height: int, scale: float, generator: np.random.Generator
) -> list[list[int]]:
    """Put one rectangle in each cell of a grid, with space on its right for its neighbour."""
    column_count = 3 if width >= height else 2
    cell_size = np.array([width / column_count, height / (len(COLORS) // column_count)])
    boxes = []
    for color in range(len(COLORS)):
        # The first is by the origin, where a far corner and a size are nearly equal.
        xy_min = generator.uniform((0.08, 0.1), (0.18, 0.25)) if color else np.array([0.06, 0.06])
        xy_max = xy_min + scale * generator.uniform((0.36, 0.4), (0.48, 0.55))
        corners = (np.array([xy_min, xy_max]) + divmod(color, column_count)[::-1]) * cell_size
        boxes.append(corners.round().astype(int).ravel().tolist())
    return boxes


def get_stored_image(image: ProbeImage) -> ProbeImage:
    """Return `image` as an application sees it that ignores its EXIF orientation."""
    if image.orientation == 1:
        return image
    width, height = image.size
    x1, y1, x2, y2 = np.transpose(image.boxes)
    if image.orientation == 3:
        boxes = np.column_stack([width - x2, height - y2, width - x1, height - y1])
        return image._replace(boxes=boxes.tolist())
    boxes = np.column_stack([y1, width - x2, y2, width - x1])
    return image._replace(size=(height, width), boxes=boxes.tolist())


def render_image(image: ProbeImage) -> Image.Image:
    """Return the upright RGB pixels of `image`."""
    pixels = Image.new("RGB", (image.size[0], image.size[1]), (BACKGROUND_LEVEL,) * 3)
    for (x1, y1, x2, y2), color in zip(image.boxes, RGB_COLORS.tolist(), strict=False):
        ImageDraw.Draw(pixels).rectangle((x1, y1, x2 - 1, y2 - 1), tuple(color))
    return pixels


def save_image(image: ProbeImage, directory: Path) -> None:
    """Write `image` into `directory`, with its EXIF orientation."""
    pixels = render_image(image)
    if image.orientation == 1:
        pixels.save(directory / image.name, compress_level=1)
        return
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = image.orientation
    stored = pixels.transpose(_STORAGE_TRANSPOSITIONS[image.orientation])
    stored.save(directory / image.name, exif=exif, quality=98, subsampling=0)


def locate_rectangles(pixels: Array) -> list[list[int]] | None:
    """Return the corners of the six rectangles in `pixels` (H, W, 3), or None if one is missing.

    Thin lines of a rectangle's colour are ignored.
    """
    boxes = []
    for color in RGB_COLORS:
        mask = (np.abs(pixels - color.astype(np.int16)) < 28).all(axis=2)
        if mask.sum() < 9:
            return None
        columns, rows = (np.flatnonzero(n > 0.3 * n.max()) for n in (mask.sum(0), mask.sum(1)))
        boxes.append([int(n) for n in (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)])
    return boxes


def register_canvas(image: ProbeImage, rectangles: list[list[int]]) -> tuple[ProbeImage, Array]:
    """Find how `image` was resized and padded to give a canvas.

    Args:
        image: The probe image.
        rectangles: The result of `locate_rectangles` for the canvas.

    Returns:
        The upright or the stored image, whichever the canvas shows, and a gain and an offset
        (2, 4), for which `canvas box = gain × image box + offset`.
    """
    fits = []
    for view in image, get_stored_image(image):
        for order in slice(None), list(SWAPPED_COLORS):  # The canvas may be RGB or BGR.
            source = np.array(view.boxes)[order].reshape(-1, 2)
            target = np.reshape(rectangles, (-1, 2))
            mapping = np.transpose([np.polyfit(source[:, k], target[:, k], 1) for k in (0, 1)])
            error = np.abs(source * np.abs(mapping[0]) + mapping[1] - target).mean()
            fits.append((error, view, np.tile(mapping, 2)))
    return min(fits, key=lambda fit: fit[0])[1:]
