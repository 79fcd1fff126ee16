"""Choose the image size, crop size and strides from a data set's box sizes and the time limit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from yolotf.data.anchors import get_scaled_box_sizes
from yolotf.data.records import Example

# All sizes are in pixels. A GPU scales some of them up.
_TARGET_SMALL_BOX_SIZE = 21  # What the 5th-percentile box is resized to.
_COARSE_BOX_SIZE = 48  # If that box is larger than this, the finest strides are unnecessary.
MIN_IMAGE_SIZE = 320
_MIN_SHORT_RUN_IMAGE_SIZE = 192
_MAX_IMAGE_SIZE = 2048
_MAX_LINEAR_IMAGE_SIZE = 512  # Above it, the size grows as a square root to keep context in a crop.
_MAX_UNCROPPED_IMAGE_SIZE = 352
_MIN_CROP_SIZE = 192
_SHORT_RUN_MINUTES = 5


class Sizing(NamedTuple):
    """The sizes that suit a data set, in pixels."""

    image_size: int  # The longer side of a resized image.
    crop_size: int = 0  # 0 for whole images.
    allows_coarse_strides: bool = False
    explanation: str = ""


def is_short_run(minutes: float | None, on_gpu: bool) -> bool:
    """Return whether a time limit of `minutes` is too short for the usual minimum image size."""
    return not on_gpu and minutes is not None and minutes <= _SHORT_RUN_MINUTES


def choose_sizing(
    examples: Sequence[Example], minutes: float | None, on_gpu: bool, image_size: int | None = None
) -> Sizing:
    """Return the smallest sizes at which the small objects still have enough pixels.

    Args:
        examples: The training examples. At least one has a box.
        minutes: The time limit of the run, if any.
        on_gpu: Whether the run uses a GPU.
        image_size: A fixed image size, if there is one.
    """
    sides = get_scaled_box_sizes(examples, 1)  # As fractions of the image's longer side.
    small_box = np.quantile(np.sqrt(sides.prod(axis=1)), 0.05)
    large_box = np.quantile(sides.max(axis=1), 0.98)
    native_size = np.quantile([max(example.size) for example in examples], 0.9)
    minimum = _MIN_SHORT_RUN_IMAGE_SIZE if is_short_run(minutes, on_gpu) else MIN_IMAGE_SIZE
    ideal = _TARGET_SMALL_BOX_SIZE * (1.5 if on_gpu else 1) / small_box
    ideal = min(ideal, math.sqrt(ideal * _MAX_LINEAR_IMAGE_SIZE), native_size, _MAX_IMAGE_SIZE)
    size = image_size or round(max(ideal, minimum) / 32) * 32
    explanation = f"the 5th-percentile box size is {small_box * size:.0f} px at image size {size}"
    # A crop is 2.5 times the size of a large box, to include its context.
    crop = max(_MIN_CROP_SIZE * (3 if on_gpu else 1), 32 * math.ceil(2.5 * large_box * size / 32))
    if size > _MAX_UNCROPPED_IMAGE_SIZE * (2 if on_gpu else 1) and crop < 0.7 * size:
        explanation += f"; the 98th is {large_box * size:.0f} px, small enough to train on crops"
    else:
        crop = 0
    is_coarse = bool(small_box * size > _COARSE_BOX_SIZE)
    return Sizing(size, crop, is_coarse, explanation + "; coarse strides suffice" * is_coarse)
