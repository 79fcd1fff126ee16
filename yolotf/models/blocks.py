"""The layers that network bodies are built from. Features are (B, H, W, channels)."""

from collections.abc import Callable, Sequence
from typing import Any

from yolotf.runtime.backend import Tensor, layers

Pyramid = dict[int, Tensor]  # Feature maps by stride in pixels.

# With Keras' default of 0.99, the statistics lag the weights by hundreds of steps in a short run.
BATCH_NORM_MOMENTUM = 0.9
BACKBONE_PREFIX = "backbone."  # Starts the name of each layer of a pretrained backbone.


def build_batch_norm(name: str | None = None) -> Any:
    """Return a batch normalisation layer with this project's momentum and Darknet's epsilon."""
    return layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, epsilon=1e-5, name=name)


def apply_conv(
    x: Tensor, filters: int, kernel_size: int = 3, stride: int = 1, negative_slope: float = 0.1
) -> Tensor:
    """Apply a convolution with Darknet's padding, batch normalisation and a leaky ReLU to `x`."""
    if stride > 1:  # "same" would pad the bottom and the right instead.
        x = layers.ZeroPadding2D(((1, 0), (1, 0)))(x)
    padding = "same" if stride == 1 else "valid"
    x = layers.Conv2D(filters, kernel_size, stride, padding, use_bias=False)(x)
    x = build_batch_norm()(x)
    return layers.LeakyReLU(negative_slope)(x) if negative_slope else layers.ReLU()(x)


def apply_spp(x: Tensor) -> Tensor:
    """Spatial pyramid pooling: concatenate max pools of `x` over 13, 9 and 5 cells, and `x`."""
    pooled = [x]
    for _ in range(3):  # Two 5×5 pools equal one 9×9 pool, and three equal one 13×13 pool.
        pooled.append(layers.MaxPooling2D(5, 1, "same")(pooled[-1]))
    return layers.Concatenate()(pooled[::-1])


def apply_top_down_path(
    pyramid: Pyramid,
    strides: Sequence[int],
    reduce: Callable[[Tensor, int], Tensor],
    merge: Callable[[Tensor, int], Tensor],
) -> Pyramid:
    """Build a feature pyramid network's top-down path, and return its features at `strides`.

    Args:
        pyramid: The backbone's features.
        strides: The strides of the heads.
        reduce: `reduce(x, stride)` cuts the channels of `x` before it is upsampled to `stride`.
        merge: `merge(x, stride)` mixes the concatenated upsampled and backbone features.
    """
    stride = max(pyramid)
    merged = {stride: merge(pyramid[stride], stride)}
    while stride > min(strides):
        upsampled = layers.UpSampling2D()(reduce(merged[stride], stride // 2))
        stride //= 2
        merged[stride] = merge(layers.Concatenate()([upsampled, pyramid[stride]]), stride)
    return {stride: merged[stride] for stride in strides}


def list_strides(max_stride: int) -> list[int]:
    """Return the powers of two from 2 to `max_stride`."""
    return [2**exponent for exponent in range(1, max_stride.bit_length())]
