"""The table of architectures, `build_model`, and the image sizes that a network accepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from yoloref.spec import Spec

# Every body reaches at minimum this stride in pixels, whatever the strides of its heads.
MIN_BODY_STRIDE = 32
MAX_IMAGE_SIZE = 8192  # In pixels, for either side of the input.


def validate_strides(strides: Sequence[int], name: str) -> None:
    """Raise ValueError unless the model `name` can have heads at `strides`, in pixels."""
    if len(set(strides)) < len(strides) or any(s < 4 or s & (s - 1) for s in strides):
        raise ValueError(f"{name} needs distinct strides among 4, 8, 16, ..., got {strides}")


def get_size_multiple(strides: Sequence[int]) -> int:
    """Return the number that the input's sides must be multiples of, for heads at `strides`."""
    return max((MIN_BODY_STRIDE, *strides))


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at minimum `size`."""
    return size + -size % multiple


def round_up_image_size(minimum: int, strides: Sequence[int]) -> int:
    """Return the smallest valid input side of at least `minimum` pixels, for heads at `strides`."""
    return round_up(minimum, get_size_multiple(strides))


@dataclass(frozen=True)
class Architecture:
    """A built-in network body.

    Attributes:
        module: The module of this package that defines the body. It is imported on first use.
        function: The name of the function that builds the body.
        strides: The default strides of the heads, in pixels.
        imagenet: The name of the backbone's ImageNet weights on the Hugging Face Hub, if any.
    """

    module: str
    function: str
    strides: tuple[int, ...] = (32, 16, 8)
    imagenet_weights: str | None = None


ARCHITECTURES = {
    "default": Architecture("bodies", "build_compact", (16, 8)),
    "large": Architecture("bodies", "build_large"),
    "yolov3": Architecture("bodies", "build_yolov3"),
    "yolov3-spp": Architecture("bodies", "build_yolov3_spp"),
    "yolov3-tiny": Architecture("bodies", "build_yolov3_tiny", (32, 16)),
} | {
    name: Architecture("imagenet", f"build_{name}", imagenet_weights=f"timm/{hub_name}")
    for name, hub_name in {
        "resnet18": "resnet18.a1_in1k",
        "resnet50": "resnet50.a1_in1k",
        "densenet121": "densenet121.ra_in1k",
        "mobilenetv2": "mobilenetv2_100.ra_in1k",
        "mobilenetv4": "mobilenetv4_conv_small.e2400_r224_in1k",
    }.items()
}


def build_model(name: Any, spec: Spec, weights: str | None = None) -> Any:
    """Build a Keras model from RGB images (B, H, W, 3) in [0, 1] to the logits of each head.

    H and W may be any multiples of 32 and of the strides. The model can be trained by Keras alone:

        model.compile("adam")  # or compile("adam", loss=PRESETS["darknet"])
        model.fit(images, {"boxes": boxes, "labels": labels})
        detector = yolotf.as_detector(model, classes, image_size)

    Args:
        name: A key of `ARCHITECTURES`, or a Keras backbone of your own, which gets a neck.
        spec: The heads. Their strides must be distinct powers of two, from 4 up.
        weights: For an ImageNet backbone: "imagenet", a timm model's name on the Hugging Face Hub,
            or a directory with its files. By default the weights are random.

    Returns:
        A model whose outputs are (B, rows, cols, anchors, channels) for each head. Until it is
        trained, they equal the spec's initial logits for any input.
    """
    if not isinstance(name, str):
        from yolotf.models.custom_backbone import build_from_backbone

        return build_from_backbone(name, spec)
    if name not in ARCHITECTURES:
        raise ValueError(f"no model is named {name!r}; choose from {', '.join(ARCHITECTURES)}")
    validate_strides(spec.strides, name)
    from yolotf.models.network import build_network
    from yolotf.models.timm_weights import load_timm_weights

    architecture = ARCHITECTURES[name]
    if weights is not None and architecture.imagenet_weights is None:
        raise ValueError(f"{name} has no ImageNet backbone to load {weights} into")
    body = getattr(import_module(f"{__name__}.{architecture.module}"), architecture.function)
    network = build_network(name, body, spec)
    if weights is not None:
        source = architecture.imagenet_weights if weights == "imagenet" else weights
        load_timm_weights(network, str(source))
    return network
