"""Loading a Darknet `.weights` file: a header, then the float32 values of each convolution."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolotf.errors import InputError
from yolotf.models.darknet import Convolution

# OpenCV's reader adds this to each variance. AlexeyAB's Darknet adds 1e-5, in inference too, which
# changes the logits of yolo-fastest by up to 0.013.
_INFERENCE_EPSILON = 1e-6


def load_darknet_weights(path: Path, convolutions: Sequence[Convolution]) -> None:
    """Assign every variable of `convolutions` from `path`, which must hold exactly those values."""
    variables = [item for convolution in convolutions for item in _iterate_variables(convolution)]
    expected_count = sum(math.prod(variable.shape) for variable, _ in variables)
    file_size = path.stat().st_size
    major, minor = np.fromfile(path, "<i4", 2).tolist() if file_size >= 16 else (0, 0)
    # From version 0.2 on, the header's count of training images takes eight bytes instead of four.
    header_size = 20 if major * 10 + minor >= 2 and major < 1000 and minor < 1000 else 16
    if file_size != header_size + 4 * expected_count:
        raise InputError(
            f"{path}: holds {max(file_size - header_size, 0) / 4:,.10g} floats, but the cfg needs "
            f"{expected_count:,}; they belong to different models, or the file is truncated"
        )
    with path.open("rb") as file:
        file.seek(header_size)
        for variable, axes in variables:
            values = np.fromfile(file, "<f4", math.prod(variable.shape))
            if not np.isfinite(values).all():
                offset = file.tell() - values.nbytes + 4 * int(np.isfinite(values).argmin())
                raise InputError(f"{path}: the float at byte {offset:,} is not finite")
            values = values.reshape([variable.shape[axis] for axis in axes])
            variable.assign(values.transpose(np.argsort(axes)))
    for _, norm in convolutions:
        if norm:  # The layer keeps Darknet's epsilon for training, so adjust the variance instead.
            norm.moving_variance.assign(norm.moving_variance + (_INFERENCE_EPSILON - norm.epsilon))


def _iterate_variables(convolution: Convolution) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield each variable in the file's order, with the order in which the file has its axes."""
    groups, norm = convolution
    if norm:
        vectors = [norm.beta, norm.gamma, norm.moving_mean, norm.moving_variance]
    else:
        vectors = [layer.bias for layer in groups]
    yield from ((vector, (0,)) for vector in vectors)
    # The file has (out, in, rows, cols). A depthwise kernel is (rows, cols, in, multiplier).
    for layer in groups:
        yield layer.kernel, (3, 2, 0, 1) if hasattr(layer, "filters") else (2, 3, 0, 1)
