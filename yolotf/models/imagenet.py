"""ResNet, DenseNet, MobileNetV2 and MobileNetV4 as timm defines them, under a light neck.

Layers have timm's names, by which `timm_weights` finds their weights. Keras' own versions pad and
stride differently, so they compute other features from the same weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from yolotf.models import MIN_BODY_STRIDE, get_size_multiple
from yolotf.models.blocks import (
    BACKBONE_PREFIX,
    Pyramid,
    apply_conv,
    apply_top_down_path,
    build_batch_norm,
    list_strides,
)
from yolotf.runtime.backend import Tensor, layers

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
RESCALING_NAME = f"{BACKBONE_PREFIX}scaling"

# For each stage after the first: channels, block count, and the stride of its first block.
_MOBILENET_V2_STAGES = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
# The last two stages, by channels. For each block: the sizes of its first and middle depthwise
# kernels (0 if absent), and its expansion ratio.
_MOBILENET_V4_STAGES = {
    96: [(5, 5, 3), *[(0, 3, 2)] * 4, (3, 0, 4)],
    128: [(3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)],
}


def compute_rescaling(mean: Sequence[float], std: Sequence[float]) -> tuple[list[float], ...]:
    """Return the `scale` and `offset` of a `Rescaling` that computes (pixel − mean) / std."""
    return [1 / s for s in std], [-m / s for m, s in zip(mean, std, strict=True)]


def _standardize(images: Tensor) -> Tensor:
    scale, offset = compute_rescaling(IMAGENET_MEAN, IMAGENET_STD)
    return layers.Rescaling(scale, offset, name=RESCALING_NAME)(images)


def _conv(x: Tensor, name: str, filters: int | None, size: int = 1, stride: int = 1) -> Tensor:
    """Convolve with PyTorch's symmetric padding; depthwise if `filters` is None."""
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2)(x)
    layer_class = partial(layers.Conv2D, filters) if filters else layers.DepthwiseConv2D
    padding = "same" if stride == 1 else "valid"
    return layer_class(size, stride, padding, use_bias=False, name=BACKBONE_PREFIX + name)(x)


def _norm(x: Tensor, name: str) -> Tensor:
    return build_batch_norm(BACKBONE_PREFIX + name)(x)


def _relu(x: Tensor, max_value: float | None = None) -> Tensor:
    return layers.ReLU(max_value)(x)


def _build_stem(images: Tensor, conv_name: str, norm_name: str) -> Tensor:
    x = _relu(_norm(_conv(_standardize(images), conv_name, 64, 7, 2), norm_name))
    return layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))


def _build_resnet(images: Tensor, block_counts: Sequence[int], bottleneck: bool) -> Pyramid:
    x = _build_stem(images, "conv1", "bn1")
    pyramid = {}
    for stage, block_count in enumerate(block_counts):
        width = 64 << stage
        for block in range(block_count):
            name = f"layer{stage + 1}.{block}."
            stride = 2 if stage and not block else 1
            convolutions = [(width, 3, stride), (width, 3, 1)]  # Filters, kernel size, stride.
            if bottleneck:
                convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = x
            for i, arguments in enumerate(convolutions, 1):
                y = _conv(_relu(y) if i > 1 else y, f"{name}conv{i}", *arguments)
                y = _norm(y, f"{name}bn{i}")
            if y.shape[-1] != x.shape[-1]:
                x = _conv(x, f"{name}downsample.0", y.shape[-1], 1, stride)
                x = _norm(x, f"{name}downsample.1")
            x = _relu(layers.Add()([x, y]))
        pyramid[4 << stage] = x
    return pyramid


def _build_densenet(images: Tensor) -> Pyramid:
    x = _build_stem(images, "features.conv0", "features.norm0")
    pyramid = {}
    for stage, layer_count in enumerate((6, 12, 24, 16), 1):
        for layer in range(1, layer_count + 1):
            name = f"features.denseblock{stage}.denselayer{layer}."
            y = _conv(_relu(_norm(x, f"{name}norm1")), f"{name}conv1", 128)
            y = _conv(_relu(_norm(y, f"{name}norm2")), f"{name}conv2", 32, 3)
            x = layers.Concatenate()([x, y])
        name = f"features.transition{stage}."
        pyramid[2 << stage] = x = _relu(_norm(x, f"{name}norm" if stage < 4 else "features.norm5"))
        if stage < 4:
            x = layers.AveragePooling2D(2)(_conv(x, f"{name}conv", x.shape[-1] // 2))
    return pyramid


def _build_mobilenet_v2(images: Tensor) -> Pyramid:
    x = _relu(_norm(_conv(_standardize(images), "conv_stem", 32, 3, 2), "bn1"), 6)
    x = _relu(_norm(_conv(x, "blocks.0.0.conv_dw", None, 3), "blocks.0.0.bn1"), 6)
    x = _norm(_conv(x, "blocks.0.0.conv_pw", 16), "blocks.0.0.bn2")
    total_stride = 2
    pyramid = {}
    for stage, (width, block_count, first_stride) in enumerate(_MOBILENET_V2_STAGES, 1):
        total_stride *= first_stride
        for block in range(block_count):
            name = f"blocks.{stage}.{block}."
            stride = 1 if block else first_stride
            y = _relu(_norm(_conv(x, f"{name}conv_pw", 6 * x.shape[-1]), f"{name}bn1"), 6)
            y = _relu(_norm(_conv(y, f"{name}conv_dw", None, 3, stride), f"{name}bn2"), 6)
            y = _norm(_conv(y, f"{name}conv_pwl", width), f"{name}bn3")
            x = layers.Add()([x, y]) if block else y
        pyramid[total_stride] = x
    return pyramid


def _build_mobilenet_v4(images: Tensor) -> Pyramid:
    def conv_norm(x: Tensor, name: str, *arguments: Any, norm: str = "bn") -> Tensor:
        return _norm(_conv(x, f"{name}.conv", *arguments), f"{name}.{norm}")

    x = _relu(_norm(_conv(_standardize(images), "conv_stem", 32, 3, 2), "bn1"))
    pyramid = {}
    for stage, (inner_width, width) in enumerate([(32, 32), (96, 64)]):
        x = _relu(conv_norm(x, f"blocks.{stage}.0", inner_width, 3, 2, norm="bn1"))
        pyramid[4 << stage] = x = _relu(conv_norm(x, f"blocks.{stage}.1", width, norm="bn1"))
    for stage, (width, blocks) in enumerate(_MOBILENET_V4_STAGES.items(), 2):
        for block, (first_size, middle_size, expansion) in enumerate(blocks):
            name = f"blocks.{stage}.{block}"
            y = conv_norm(x, f"{name}.dw_start", None, first_size) if first_size else x
            y = _relu(conv_norm(y, f"{name}.pw_exp", expansion * x.shape[-1]))
            if middle_size:
                y = _relu(conv_norm(y, f"{name}.dw_mid", None, middle_size, 1 if block else 2))
            y = conv_norm(y, f"{name}.pw_proj", width)
            x = layers.Add()([x, y]) if block else y
        pyramid[4 << stage] = x
    pyramid[32] = _relu(conv_norm(x, "blocks.4.0", 960, norm="bn1"))
    return pyramid


def build_light_neck(pyramid: Pyramid, strides: Sequence[int], max_width: int) -> Pyramid:
    """Return features at `strides`, of up to `max_width` channels, from a backbone's `pyramid`."""

    def reduce(x: Tensor, stride: int) -> Tensor:
        return apply_conv(x, min(max_width * stride // 16, max_width), 1)

    def merge(x: Tensor, stride: int) -> Tensor:
        x = reduce(x, stride)
        return apply_conv(x, x.shape[-1])

    for stride in list_strides(get_size_multiple(strides)):
        if stride > MIN_BODY_STRIDE:
            pyramid[stride] = apply_conv(pyramid[stride // 2], max_width, stride=2)
    return apply_top_down_path(pyramid, strides, reduce, merge)


def _add_neck(
    build_backbone: Callable[[Tensor], Pyramid], max_width: int
) -> Callable[..., Pyramid]:
    return lambda images, strides: build_light_neck(build_backbone(images), strides, max_width)


# These are bodies, as in `bodies.py`.
build_resnet18 = _add_neck(partial(_build_resnet, block_counts=(2, 2, 2, 2), bottleneck=False), 128)
build_resnet50 = _add_neck(partial(_build_resnet, block_counts=(3, 4, 6, 3), bottleneck=True), 256)
build_densenet121 = _add_neck(_build_densenet, 256)
build_mobilenetv2 = _add_neck(_build_mobilenet_v2, 128)
build_mobilenetv4 = _add_neck(_build_mobilenet_v4, 96)
