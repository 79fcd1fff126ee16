"""A detection network around the user's own Keras backbone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from yolotf.errors import InputError, summarize_error
from yolotf.models import MIN_BODY_STRIDE
from yolotf.models.blocks import BACKBONE_PREFIX, Pyramid, apply_conv, list_strides
from yolotf.models.imagenet import build_light_neck
from yolotf.models.network import Network, build_image_input, build_network
from yolotf.models.storage import build_network_from_config
from yolotf.runtime.backend import Tensor, keras

_TRACE_SIZE = 256  # The image side, in pixels, at which the strides of feature maps are measured.
_NECK_WIDTH = 128


def build_from_backbone(backbone: Any, spec: Any) -> Network:
    """Add a neck and prediction layers to a backbone.

    Args:
        backbone: A Keras model from RGB images (B, H, W, 3) in [0, 1] to feature maps. If it has
            only one output, its last internal feature map at each stride is also used.
        spec: The heads to predict.
    """

    def build_body(images: Tensor, strides: Sequence[int]) -> Pyramid:
        extractor, map_strides = _build_feature_extractor(backbone)
        pyramid = dict(zip(map_strides, keras.tree.flatten(extractor(images)), strict=True))
        if min(pyramid) > min(strides):
            raise InputError(
                f"{backbone.name} has no features at stride {min(strides)}, only at {map_strides}"
            )
        for stride in list_strides(MIN_BODY_STRIDE):
            if stride > min(pyramid) and stride not in pyramid:
                pyramid[stride] = apply_conv(pyramid[stride // 2], _NECK_WIDTH, stride=2)
        return build_light_neck(pyramid, strides, _NECK_WIDTH)

    return build_network("own", build_body, spec)


def _build_feature_extractor(backbone: Any) -> tuple[Any, list[int]]:
    """Return a model for any image size that shares the backbone's layers, and its strides."""
    try:
        images = build_image_input()
        layer_outputs: list[Tensor] = []
        if isinstance(backbone, keras.Function):
            outputs = _clone_for_any_size(backbone, images, layer_outputs).outputs
        else:
            outputs = keras.tree.flatten(_call_layer(layer_outputs, backbone, images))
        candidates = outputs if len(outputs) > 1 else layer_outputs
        maps = [x for x in candidates if len(x.shape) == 4 and x is not images]
        shapes = keras.Model(images, maps).compute_output_shape((1, _TRACE_SIZE, _TRACE_SIZE, 3))
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"{backbone.name} must take images (B, H, W, 3) of any size, and give feature maps; "
            f"leave its classifier out: {summarize_error(error)}"
        ) from error
    stride_by_height = {_TRACE_SIZE // stride: stride for stride in list_strides(MIN_BODY_STRIDE)}
    heights = [shape[1] for shape in (shapes if isinstance(shapes, list) else [shapes])]
    pyramid = {
        stride_by_height[height]: x
        for height, x in zip(heights, maps, strict=True)
        if height in stride_by_height
    }
    if not pyramid:
        raise InputError(f"{backbone.name} gives no feature map at a stride of 4, 8, 16 or 32")
    return keras.Model(images, list(pyramid.values()), name=f"{BACKBONE_PREFIX}own"), list(pyramid)


def _clone_for_any_size(model: Any, inputs: Any, layer_outputs: list[Tensor]) -> Any:
    """Apply the layers of a functional `model`, without copying them, to new `inputs`."""
    call_function = partial(_call_layer, layer_outputs)
    return keras.models.clone_model(model, inputs, lambda layer: layer, call_function)


def _call_layer(layer_outputs: list[Tensor], layer: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `layer` on `x`, and append its outputs to `layer_outputs`."""
    # A nested model would reject any input size but its own.
    if isinstance(layer, keras.Sequential):
        for sublayer in layer.layers:
            x = _call_layer(layer_outputs, sublayer, x)
        return x
    if isinstance(layer, keras.Function) and len(layer.inputs) == 1 and len(x.shape) == 4:
        layer = _clone_for_any_size(layer, keras.Input((None, None, x.shape[-1])), [])
    result = layer(x, *args, **kwargs)
    layer_outputs += keras.tree.flatten(result)
    return result


def require_loadable(network: Network) -> None:
    """Raise InputError if `network` could not be loaded once saved, which would lose a run."""
    try:
        build_network_from_config(keras.saving.serialize_keras_object(network))
    except (InputError, NotImplementedError) as error:
        raise InputError(
            f"{network.name} could not be loaded once saved. Use no Lambda, and register custom "
            f"layers with keras.saving.register_keras_serializable: {summarize_error(error)}"
        ) from None
