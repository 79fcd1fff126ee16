"""Building the Keras network that a Darknet cfg describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from yoloref import HeadSpec
from yolotf.models import get_size_multiple
from yolotf.models.blocks import build_batch_norm
from yolotf.models.darknet_cfg import DEFAULT_CLASS_COUNT, Section
from yolotf.models.network import Channels, Network, build_image_input, wrap_heads
from yolotf.runtime.backend import Tensor, layers

MAX_WEIGHT_COUNT = 10**9  # The largest YOLOv4 has 0.3e9.
_KERAS_ACTIVATIONS = {"mish": "mish", "swish": "silu", "logistic": "sigmoid", "relu": "relu"}


class Convolution(NamedTuple):
    """The layers that hold the weights of one `[convolutional]` section."""

    groups: list[Any]  # One layer for each group, or a single depthwise layer.
    norm: Any  # The batch normalisation layer, or None.


class _Output(NamedTuple):
    x: Tensor
    stride: int  # In pixels of the image.


def build_darknet(sections: Sequence[Section]) -> tuple[Network, list[Convolution]]:
    """Return the network of a cfg's layer `sections`, and its convolutions in file order.

    The weights are random until `load_darknet_weights` assigns them.
    """
    builder = _Builder(sections)
    for section in sections:
        builder.outputs.append(getattr(builder, f"build_{section.kind}")(section))
    spec = _build_spec(builder.heads)
    for section, output in zip(sections, builder.outputs, strict=True):
        if get_size_multiple(spec.strides) % output.stride or output.stride & (output.stride - 1):
            raise section.make_error(f"a stride of {output.stride} pixels is not supported here")
    heads = [output.x for _, output in builder.heads]
    return wrap_heads("darknet", builder.images, heads, spec), builder.convolutions


class _Builder:
    """Has a method `build_KIND` for each kind of section, which returns that section's output."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self.sections = sections
        self.images = build_image_input()
        self.weight_count = 0
        self.outputs: list[_Output] = []
        self.convolutions: list[Convolution] = []
        self.heads: list[tuple[Section, _Output]] = []

    @property
    def previous(self) -> _Output:
        return self.outputs[-1] if self.outputs else _Output(self.images, 1)

    def build_convolutional(self, section: Section) -> _Output:
        x, input_stride = self.previous
        channels = x.shape[-1]
        filters, size, stride, groups = (
            section.get_integer(key, 1) for key in ("filters", "size", "stride", "groups")
        )
        has_norm = section.get_flag("batch_normalize")
        padding = size // 2 if section.get_flag("pad") else section.get_integer("padding", 0, 0)
        if not size - stride <= 2 * padding < size:
            cause = f"with size={size} and a padding of {padding}, the output is not input / stride"
            raise section.make_error(cause)
        if channels % groups or filters % groups:
            cause = f"groups={groups} must divide its {channels} inputs and {filters} filters"
            raise section.make_error(cause, "groups")
        self.weight_count += size * size * channels * filters // groups
        if self.weight_count > MAX_WEIGHT_COUNT:
            raise section.make_error(f"the network has more than {MAX_WEIGHT_COUNT:,} weights")

        following = self.sections[len(self.outputs) + 1 :][:1]
        if following and following[0].kind == "yolo":
            # With new_coords, the sigmoid is part of the decoding.
            expected = "logistic" if following[0].get_flag("new_coords") else "linear"
            activation = section.get_text("activation", "logistic")
            if (activation, has_norm, stride, groups) != (expected, False, 1, 1):
                raise section.make_error(
                    f"before this [yolo] it must have activation={expected}, and no "
                    "batch_normalize, stride or groups"
                )
            name = f"predict_{len(self.heads)}"
            predictor = layers.Conv2D(filters, size, 1, "same", dtype="float32", name=name)
            self.convolutions.append(Convolution([predictor], None))
            return _Output(predictor(x), input_stride)

        if stride > 1 and padding:
            x = layers.ZeroPadding2D(padding)(x)
        options = {"strides": stride, "padding": "valid" if stride > 1 else "same"}
        options["use_bias"] = not has_norm
        if groups == channels > 1:
            parts = [layers.DepthwiseConv2D(size, depth_multiplier=filters // groups, **options)]
            x = parts[0](x)
        else:  # Keras' own `groups` needs XLA on a CPU, and so cannot be exported.
            parts = [layers.Conv2D(filters // groups, size, **options) for _ in range(groups)]
            x = _concatenate([part(_select_group(x, i, groups)) for i, part in enumerate(parts)])
        norm = build_batch_norm() if has_norm else None
        self.convolutions.append(Convolution(parts, norm))
        x = _apply_activation(norm(x) if norm else x, section, "logistic")
        return _Output(x, input_stride * stride)

    def build_shortcut(self, section: Section) -> _Output:
        inputs = [*self._get_inputs(section, "from"), self.previous]
        if len({(x.shape[-1], stride) for x, stride in inputs}) > 1:
            raise section.make_error("layers of different shapes cannot be added", "from")
        total = layers.Add()([x for x, _ in inputs])
        return _Output(_apply_activation(total, section, "linear"), self.previous.stride)

    def build_route(self, section: Section) -> _Output:
        inputs = self._get_inputs(section, "layers")
        groups = section.get_integer("groups", 1)
        group_index = section.get_integer("group_id", 0, 0, groups - 1)
        if len({stride for _, stride in inputs}) > 1:
            raise section.make_error("layers of different sizes cannot be concatenated", "layers")
        if any(x.shape[-1] % groups for x, _ in inputs):
            raise section.make_error(f"groups={groups} must divide the channels", "groups")
        parts = [_select_group(x, group_index, groups) for x, _ in inputs]
        return _Output(_concatenate(parts), inputs[0].stride)

    def build_maxpool(self, section: Section) -> _Output:
        x, input_stride = self.previous
        stride = section.get_integer("stride", 1)
        size = section.get_integer("size", stride)
        section.get_integer("padding", size - 1, size - 1, size - 1)  # Only the default is valid.
        # Darknet's window starts (size − 1) // 2 early at any stride; Keras' only at stride 1.
        if (size - 1) // 2 != max(size - stride, 0) // 2:
            x = layers.MaxPooling2D(size, 1, "same")(x)
            size = 1
        return _Output(layers.MaxPooling2D(size, stride, "same")(x), input_stride * stride)

    def build_upsample(self, section: Section) -> _Output:
        x, input_stride = self.previous
        factor = section.get_integer("stride", 2)
        if input_stride % factor:
            cause = f"cannot upsample a feature map of stride {input_stride} by {factor}"
            raise section.make_error(cause, "stride")
        return _Output(layers.UpSampling2D(factor)(x), input_stride // factor)

    def build_dropout(self, section: Section) -> _Output:
        return self.previous

    def build_yolo(self, section: Section) -> _Output:
        if not self.outputs or self.sections[len(self.outputs) - 1].kind != "convolutional":
            raise section.make_error("must follow a [convolutional]")
        self.heads.append((section, self.previous))
        return self.previous

    def _get_inputs(self, section: Section, key: str) -> list[_Output]:
        """Return the outputs of the earlier layers that `key` lists. An index may be negative."""
        indices = section.get_numbers(key)
        count = len(self.outputs)
        for index in indices:
            if not -count <= index < count or self.sections[index % count].kind == "yolo":
                raise section.make_error(f"{key}={index} is not an earlier layer of features", key)
        return [self.outputs[index] for index in indices]


def _select_group(x: Tensor, index: int, group_count: int) -> Tensor:
    return Channels(index, group_count)(x) if group_count > 1 else x


def _concatenate(parts: list[Tensor]) -> Tensor:
    return layers.Concatenate()(parts) if len(parts) > 1 else parts[0]


def _apply_activation(x: Tensor, section: Section, default: str) -> Tensor:
    name = section.get_text("activation", default)
    if name in _KERAS_ACTIVATIONS:
        return layers.Activation(_KERAS_ACTIVATIONS[name])(x)
    if name not in ("leaky", "linear"):
        known = ", ".join(["leaky", "linear", *_KERAS_ACTIVATIONS])
        raise section.make_error(f"activation={name} is not supported, only {known}", "activation")
    return layers.LeakyReLU(0.1)(x) if name == "leaky" else x


def _build_spec(heads: Sequence[tuple[Section, _Output]]) -> HeadSpec:
    """Return the spec of the `[yolo]` sections. Each distinct list of anchors appears once."""
    anchors: list[tuple[float, float]] = []
    anchor_offsets: dict[tuple[float, ...], int] = {}
    scales: list[float] = []
    masks = []
    first = heads[0][0]
    class_count = first.get_integer("classes", DEFAULT_CLASS_COUNT)
    for section, (x, _) in heads:
        sides = tuple(section.get_numbers("anchors", float))
        count = section.get_integer("num", len(sides) // 2)
        if len(sides) != 2 * count:
            raise section.make_error(
                f"num={count}, but anchors has {len(sides)} numbers", "anchors"
            )
        mask = section.get_numbers("mask") if "mask" in section.options else range(count)
        if not all(0 <= index < count for index in mask):
            raise section.make_error(f"mask must hold indices from 0 to {count - 1}", "mask")
        for key, default in ("classes", DEFAULT_CLASS_COUNT), ("new_coords", 0):
            if section.get_integer(key, default, 0) != first.get_integer(key, default, 0):
                raise section.make_error(f"{key} differs from that of the first [yolo]", key)
        if x.shape[-1] != (expected := len(mask) * (5 + class_count)):
            raise section.make_error(
                f"{len(mask)} anchors and {class_count} classes need filters={expected} in the "
                f"layer before, not {x.shape[-1]}"
            )
        if sides not in anchor_offsets:
            anchor_offsets[sides] = len(anchors)
            anchors += zip(sides[::2], sides[1::2], strict=True)
        masks.append([anchor_offsets[sides] + index for index in mask])
        scale = section.get_numbers("scale_x_y", float) if "scale_x_y" in section.options else [1]
        if len(scale) > 1:
            cause = "scale_x_y must be one number, with a decimal point"
            raise section.make_error(cause, "scale_x_y")
        scales += scale
    strides = [output.stride for _, output in heads]
    size_decode: Any = "bounded" if first.get_flag("new_coords") else "exp"
    try:
        return HeadSpec(anchors, masks, strides, class_count, scales, size_decode)
    except ValueError as error:
        raise first.make_error(str(error)) from None
