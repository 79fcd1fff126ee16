"""Loading a timm model's weights into a backbone, from safetensors, which hold no code."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from yoloref.validation import Array
from yolotf.data.formats.text import read_text
from yolotf.errors import InputError, summarize_error
from yolotf.models.blocks import BACKBONE_PREFIX
from yolotf.models.imagenet import IMAGENET_MEAN, IMAGENET_STD, RESCALING_NAME, compute_rescaling

_WEIGHTS_NAME = "model.safetensors"
_CONFIG_NAME = "config.json"
# The commits that were tested. Any other model is downloaded at its latest commit.
_PINNED_REVISIONS = {
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/mobilenetv2_100.ra_in1k": "5afa12513b048c79b9147a5d210e9bdc50035481",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
_TIMM_VARIABLE_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# The classifier, and batch normalisation's step counters.
_UNUSED_KEYS = re.compile(r"(fc|classifier|conv_head|norm_head|bn2)\..*|.*\.num_batches_tracked")


class _Normalization(msgspec.Struct):
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD


class _Config(msgspec.Struct):
    pretrained_cfg: _Normalization = msgspec.field(default_factory=_Normalization)


def load_timm_weights(network: Any, source: str) -> None:
    """Assign the weights and the input normalisation of an ImageNet backbone.

    Args:
        network: A model from `build_model`.
        source: A safetensors file, a directory that holds one, or a name on the Hugging Face Hub.
    """
    weights_path, config_path = _locate_files(source)
    tensors = _read_tensors(weights_path)
    for layer in network.backbone:
        layer_name = layer.name.removeprefix(BACKBONE_PREFIX)
        for variable in layer.weights:
            key = f"{layer_name}.{_TIMM_VARIABLE_NAMES[variable.name]}"
            value = tensors.pop(key, None)
            if value is not None and value.ndim == 4:  # From (out, in, rows, cols).
                is_depthwise = not hasattr(layer, "filters")
                value = value.transpose((2, 3, 0, 1) if is_depthwise else (2, 3, 1, 0))
            if value is None or value.shape != variable.shape:
                cause = "is missing" if value is None else "has another shape"
                raise InputError(f"{source}: not weights of {network.name}: {key} {cause}")
            variable.assign(value)
    if unexpected := sorted(key for key in tensors if not _UNUSED_KEYS.fullmatch(key)):
        raise InputError(f"{source}: not weights of {network.name}, which has no {unexpected[0]}")
    if config_path.is_file():
        layer = network.get_layer(RESCALING_NAME)
        try:
            config = msgspec.json.decode(read_text(config_path), type=_Config).pretrained_cfg
            layer.scale, layer.offset = compute_rescaling(config.mean, config.std)
        except (msgspec.DecodeError, ZeroDivisionError) as error:
            raise InputError(f"{config_path}: {error}") from None


def _locate_files(source: str) -> tuple[Path, Path]:
    """Return the paths of the weights and the config, downloading them if necessary."""
    path = Path(source)
    if path.exists():
        weights = path / _WEIGHTS_NAME if path.is_dir() else path
        return weights, weights.with_name(_CONFIG_NAME)
    # A mistyped path must not be sent to the Hub as a name.
    if not re.fullmatch(r"timm/[\w.-]+", source):
        raise InputError(f"{source}: no such path, and not a name such as timm/resnet18.a1_in1k")
    from huggingface_hub import hf_hub_download

    try:
        download = partial(hf_hub_download, source, revision=_PINNED_REVISIONS.get(source))
        return Path(download(_WEIGHTS_NAME)), Path(download(_CONFIG_NAME))
    except Exception as error:  # Its errors come from several HTTP libraries.
        raise InputError(
            f"{source}: cannot be downloaded ({summarize_error(error, 200)}); "
            "you can give a directory "
            f"that holds its {_WEIGHTS_NAME} instead"
        ) from error


def _read_tensors(path: Path) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(
            f"{path}: not a readable safetensors file: {summarize_error(error)}"
        ) from None
