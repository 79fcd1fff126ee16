"""Evidence that the four numbers of each box are in another layout than their format's."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from yolotf.data.records import Array
from yolotf.errors import InputError

XYXY = "two corners"
XYWH = "the top left corner and the size"
CXCYWH = "the centre and the size"
# A row of four numbers in a layout, times its matrix, is x1, y1, x2, y2.
_TO_CORNERS: dict[str, Array] = {
    XYXY: np.eye(4),
    XYWH: np.kron([[1, 1], [0, 1]], np.eye(2)),
    CXCYWH: np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)),
}
_SAMPLE_COUNT = 1000
_POLYGON_TOLERANCE = 1.5  # Pixels.
_BOUNDS_TOLERANCE = 0.005  # A fraction of the image's side.


def require_xywh_by_area(values: ArrayLike, areas: ArrayLike, path: Path) -> None:
    """Refuse the boxes `values` (N, 4) of `path` if their `areas` (N,) show them to be corners."""
    first, second, third, fourth = np.asarray(values, float).reshape(-1, 4)[:_SAMPLE_COUNT].T
    areas = np.asarray(areas, float)[:_SAMPLE_COUNT]
    fits_corners = np.isclose(areas, (third - first) * (fourth - second), rtol=1e-3)
    if fits_corners.all() and not np.isclose(areas, third * fourth, rtol=1e-3).all():
        raise _create_layout_error(path, "area", XYXY)


def require_xywh_by_polygon(values: ArrayLike, bounds: ArrayLike, path: Path) -> None:
    """Refuse the boxes `values` (N, 4) if another layout gives their polygons' `bounds` (N, 4)."""
    layouts = [
        layout
        for layout, matrix in _TO_CORNERS.items()
        if np.allclose(
            np.reshape(values, (-1, 4)) @ matrix,
            np.reshape(bounds, (-1, 4)),
            atol=_POLYGON_TOLERANCE,
        )
    ]
    if layouts and XYWH not in layouts:
        raise _create_layout_error(path, "segmentation", layouts[0])


def _create_layout_error(path: Path, field: str, layout: str) -> InputError:
    return InputError(
        f"{path}: each {field} fits a bbox of {layout}, but the format's bbox is x, y, width, "
        "height; convert the boxes"
    )


def find_layout_inside_image(corners: Array, layout: str) -> str | None:
    """Return a layout in which all boxes lie inside their images, if there is one.

    corners: (N, 4), as fractions of the image, computed from numbers that were read as `layout`.
    """
    values = corners @ np.linalg.inv(_TO_CORNERS[layout])
    for other, matrix in _TO_CORNERS.items():
        boxes = values @ matrix
        is_inside = np.abs(boxes - 0.5) <= 0.5 + _BOUNDS_TOLERANCE
        if is_inside.all() and (boxes[:, :2] <= boxes[:, 2:]).all():
            return other
    return None
