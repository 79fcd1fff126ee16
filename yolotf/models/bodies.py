"""Network bodies that train from scratch: the default, its larger variant, and YOLOv3's three.

A body maps RGB images (B, H, W, 3) in [0, 1] to a feature map for each of the heads' `strides`.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from yolotf.models import get_size_multiple
from yolotf.models.blocks import (
    Pyramid,
    apply_conv,
    apply_spp,
    apply_top_down_path,
    build_batch_norm,
    list_strides,
)
from yolotf.runtime.backend import Tensor, layers

# The number of channels and of residual blocks, by stride.
_COMPACT_STAGES = {4: (24, 0), 8: (48, 1), 16: (96, 1), 32: (128, 2)}
_LARGE_STAGES = {4: (64, 1), 8: (128, 3), 16: (256, 4), 32: (384, 3)}
_DARKNET53_BLOCK_COUNTS = {2: 1, 4: 2, 8: 8, 16: 8, 32: 4}

_apply_relu_conv = partial(apply_conv, negative_slope=0)


def build_compact(images: Tensor, strides: Sequence[int]) -> Pyramid:
    """Build the default body: 3×3 convolutions, which are fastest on a CPU, from stride 4 on."""
    x = layers.Conv2D(_COMPACT_STAGES[4][0], 4, strides=4, use_bias=False)(images)
    x = layers.ReLU()(build_batch_norm()(x))
    return _build_neck(_build_stages(x, _COMPACT_STAGES, strides), strides)


def build_large(images: Tensor, strides: Sequence[int]) -> Pyramid:
    """Build the default body's variant for a GPU: wider, deeper, and with pyramid pooling."""
    x = _apply_relu_conv(_apply_relu_conv(images, 32, stride=2), _LARGE_STAGES[4][0], stride=2)
    pyramid = _build_stages(x, _LARGE_STAGES, strides)
    x = pyramid[max(pyramid)]
    pooled = apply_spp(_apply_relu_conv(x, x.shape[-1] // 2, 1))
    pyramid[max(pyramid)] = _apply_relu_conv(pooled, x.shape[-1], 1)
    merged = _build_neck(pyramid, strides)
    return {stride: _apply_relu_conv(x, x.shape[-1]) for stride, x in merged.items()}


def _build_stages(
    x: Tensor, stages: Mapping[int, tuple[int, int]], strides: Sequence[int]
) -> Pyramid:
    pyramid = {}
    for stride in list_strides(get_size_multiple(strides))[1:]:
        width, block_count = stages[min(stride, 32)]
        x = _apply_relu_conv(x, width, stride=2) if stride > 4 else x
        for _ in range(block_count):
            x = layers.Add()([x, _apply_relu_conv(x, width)])
        pyramid[stride] = x
    return pyramid


def _build_neck(pyramid: Pyramid, strides: Sequence[int]) -> Pyramid:
    def reduce(x: Tensor, stride: int) -> Tensor:
        return _apply_relu_conv(x, pyramid[stride].shape[-1], 1)

    def merge(x: Tensor, stride: int) -> Tensor:
        if stride == max(pyramid):
            return x
        return _apply_relu_conv(reduce(x, stride), pyramid[stride].shape[-1])

    return apply_top_down_path(pyramid, strides, reduce, merge)


def build_yolov3(images: Tensor, strides: Sequence[int], spp: bool = False) -> Pyramid:
    """Build Darknet-53 and YOLOv3's neck, with spatial pyramid pooling if `spp`."""
    widths = {stride: min(32 * stride, 1024) for stride in list_strides(get_size_multiple(strides))}

    def reduce(x: Tensor, stride: int) -> Tensor:
        return apply_conv(x, widths[stride] // 2, 1)

    def merge(x: Tensor, stride: int) -> Tensor:
        x = apply_conv(reduce(x, stride), widths[stride])
        if spp and stride == max(widths):
            x = apply_spp(reduce(x, stride))
        return reduce(apply_conv(reduce(x, stride), widths[stride]), stride)

    x = apply_conv(images, 32)
    pyramid = {}
    for stride, width in widths.items():
        x = apply_conv(x, width, stride=2)
        for _ in range(_DARKNET53_BLOCK_COUNTS.get(stride, 1)):
            x = layers.Add()([x, apply_conv(reduce(x, stride), width)])
        pyramid[stride] = x
    merged = apply_top_down_path(pyramid, strides, reduce, merge)
    return {stride: apply_conv(x, widths[stride]) for stride, x in merged.items()}


build_yolov3_spp = partial(build_yolov3, spp=True)


def build_yolov3_tiny(images: Tensor, strides: Sequence[int]) -> Pyramid:
    """Build YOLOv3-tiny's body: alternating convolutions and max pools, and a thin neck."""
    max_stride = get_size_multiple(strides)
    widths = {stride: min(16 * stride, 512) for stride in list_strides(max_stride)}

    def reduce(x: Tensor, stride: int) -> Tensor:
        return apply_conv(x, widths[stride] // 2, 1)

    def merge(x: Tensor, stride: int) -> Tensor:
        return apply_conv(x, 256, 1) if stride == max_stride else apply_conv(x, widths[stride])

    x = apply_conv(images, 16)
    pyramid = {}
    for stride, width in widths.items():
        pyramid[stride] = x = apply_conv(layers.MaxPooling2D()(x), width)
    pyramid[max_stride] = apply_conv(layers.MaxPooling2D(strides=1, padding="same")(x), 1024)
    merged = apply_top_down_path(pyramid, strides, reduce, merge)
    return {
        stride: apply_conv(x, 512) if stride == max_stride else x for stride, x in merged.items()
    }
