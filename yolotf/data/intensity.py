"""Map images of more than 8 bits per channel (16-bit, 32-bit or float) to 8 bits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolotf.data.records import Array

IntensityRange = Sequence[float]  # (low, high): the values that map to 0 and to 255.

_FULL_SCALE_SPAN = 2**14  # A 16-bit image that spans this many levels keeps its high bytes.
_FILL_VALUES = (-9999, -32767, -32768, -(2**31))  # Conventional no-data values of rasters.
_MAX_SAMPLE_SIZE = 250_000  # Pixels from which a percentile is estimated.
_MIN_LEVEL_COUNT = 32  # Of 256, that a shared range must leave to the median image.


class DeepPixels(NamedTuple):
    """An image of more than 8 bits per channel."""

    values: Array  # (H, W) or (H, W, C). A fourth channel is not a colour.
    no_data: float | None = None  # The value that the file declares for pixels without data.

    def get_colors(self) -> Array:
        """Return a float32 copy of the colour channels, with NaN where there is no data."""
        colors = self.values[..., :3] if self.values.ndim == 3 else self.values
        colors = colors.astype(np.float32)
        if self.no_data is not None:
            with np.errstate(over="ignore"):
                colors[colors == np.float32(self.no_data)] = np.nan
        return colors


class IntensityStatistics(NamedTuple):
    """The values that one image needs a range to cover."""

    low: float
    median: float
    high: float


def convert_to_uint8(pixels: DeepPixels, intensity_range: IntensityRange | None) -> Array:
    """Map `intensity_range` linearly to 0..255, or without one, the image's own range.

    Returns an array of the shape of `pixels.values`. A fourth channel keeps its high byte.
    """
    values = np.nan_to_num(pixels.values.astype(np.float32), nan=0, posinf=0, neginf=0)
    colors = values[..., :3] if values.ndim == 3 else values
    low, high = intensity_range or _find_own_range(pixels, colors)
    if high > low:
        colors[...] = (colors.clip(low, high) - low) * (65535 / (high - low))
    if intensity_range or pixels.no_data is not None:
        colors[np.isnan(pixels.values[..., :3] if values.ndim == 3 else pixels.values)] = 0
    return (values.clip(0, 65535) // 256).astype(np.uint8)


def _find_own_range(pixels: DeepPixels, finite_colors: Array) -> tuple[float, float]:
    """Return the image's extremes, or (0, 65535) if it spans much of 16 bits."""
    colors = finite_colors if pixels.no_data is None else pixels.get_colors()
    filtered = _remove_outlier_pixels(colors)
    if np.isnan(filtered).all():
        return 0, 65535
    low = float(np.nanmin(filtered))
    high = float(np.nanmax(filtered))
    is_16_bit = pixels.values.dtype.kind != "f" and low >= 0 and high < 2**16
    return (0, 65535) if is_16_bit and high - low >= _FULL_SCALE_SPAN else (low, high)


def _remove_outlier_pixels(colors: Array) -> Array:
    """Remove isolated hot and dead pixels with a 3×3 median. Non-finite values become NaN."""
    import cv2

    is_valid = np.isfinite(colors)
    if not is_valid.any():
        return np.full_like(colors, np.nan)
    filled = colors if is_valid.all() else np.where(is_valid, colors, np.median(colors[is_valid]))
    return np.where(is_valid, cv2.medianBlur(np.ascontiguousarray(filled), 3), np.nan)


def measure_intensity(pixels: DeepPixels, boxes: Array) -> IntensityStatistics | None:
    """Measure one image, or return None if it has no contrast.

    Args:
        pixels: The image.
        boxes: (N, 4) ground-truth x1, y1, x2, y2 in pixels. If there are any, values far beyond
            those of the objects and of most of the background are left out.
    """
    colors = _remove_outlier_pixels(_mask_fill_values(pixels.get_colors()))
    valid = colors[~np.isnan(colors)]
    if not valid.size or valid.min() == valid.max():
        return None
    low = float(valid.min())
    high = float(valid.max())
    sample = valid[:: valid.size // _MAX_SAMPLE_SIZE + 1]
    dark, median, bright = np.percentile(sample, [10, 50, 90]).tolist()
    for x1, y1, x2, y2 in boxes[:100].round().astype(int).clip(0).tolist():
        crop = colors[y1:y2, x1:x2]
        if (crop := crop[~np.isnan(crop)]).size:
            dark = min(dark, float(np.percentile(crop, 2)))
            bright = max(bright, float(np.percentile(crop, 98)))
    if len(boxes) and bright > dark:
        margin = (bright - dark) / 2
        low = max(low, dark - margin)
        high = min(high, bright + margin)
    return IntensityStatistics(low, median, high)


def _mask_fill_values(colors: Array) -> Array:
    """Replace no-data values that the file does not declare with NaN, in place."""
    colors[np.isin(colors, _FILL_VALUES) | (np.abs(colors) > 1e30)] = np.nan
    border = np.concatenate([colors[0], colors[-1], colors[:, 0], colors[:, -1]])
    for value in (0, 65535):  # Also real values, so only a margin around the data counts.
        if (border == value).any() and (is_fill := colors == value).mean() < 0.5:
            colors[is_fill] = np.nan
    return colors


def combine_statistics(statistics: Sequence[IntensityStatistics]) -> tuple[float, float] | None:
    """Return the range that covers the images, apart from the extremes of a few of them.

    Returns None if their values differ so much that one range would leave most without contrast.
    """
    if not statistics:
        return None
    lows, medians, highs = np.array(statistics).T
    typical_low = np.quantile(lows, 0.25, method="higher")
    typical_high = np.quantile(highs, 0.75, method="lower")
    span = max(typical_high - typical_low, (highs - lows).min())
    low = min(lows[lows >= typical_low - span].min(), np.quantile(medians, 0.02, method="higher"))
    high = max(
        highs[highs <= typical_high + span].max(), np.quantile(medians, 0.98, method="lower")
    )
    level_counts = 256 * (highs.clip(low, high) - lows.clip(low, high)) / (high - low)
    has_contrast = np.quantile(level_counts, 0.5, method="lower") >= _MIN_LEVEL_COUNT
    return (float(low), float(high)) if has_contrast else None
