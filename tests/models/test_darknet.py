"""Darknet's cfg and weights files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import build_coco_spec, require_backend

import yolotf
from yolotf.errors import InputError
from yolotf.models.darknet_cfg import read_cfg

HEAD_CFG = "[convolutional]\nfilters=6\nactivation=linear\n[yolo]\nanchors=4,5\nnum=1\nclasses=1\n"
SMALL_CFG = f"""[net]
width=32
height=32
[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=mish
[convolutional]
filters=16
groups=8
size=3
pad=1
activation=swish
[route]
layers=-1
groups=2
group_id=1
[convolutional]
filters=8
groups=2
size=3
pad=1
[dropout]
probability=.5
[shortcut]
from=0
activation=leaky
[maxpool]
size=3
stride=2
[maxpool]
size=2
stride=1
[upsample]
[route]
layers=-1,0
{HEAD_CFG}"""
WEIGHT_COUNT = 32 + 216 + 16 + 144 + 8 + 288 + 6 + 96


def write_model(directory, cfg=SMALL_CFG, weight_count=WEIGHT_COUNT, header=(0, 2, 0, 5, 0)):
    require_backend()
    values = np.random.default_rng(0).normal(0, 0.4, weight_count).astype("<f4")
    values[24:32] = 0.5 + np.abs(values[24:32])  # The variances.
    (directory / "m.cfg").write_bytes(cfg.encode())
    (directory / "m.weights").write_bytes(np.array(header, "<i4").tobytes() + values.tobytes())
    return values


def load_model(directory):
    return yolotf.load(directory / "m.cfg", "cpu", weights=directory / "m.weights")


def compute_small_cfg_in_numpy(image, values):
    """Compute `SMALL_CFG` with Darknet's own indexing, on (channels, rows, cols)."""
    stream = iter(values.astype(float))

    def read_values(*shape):
        return np.fromiter(stream, float, np.prod(shape)).reshape(shape)

    def extract_windows(x, size, stride, fill):
        padding = (size - 1) // 2
        x = np.pad(x, ((0, 0), *[(padding, size - 1 - padding)] * 2), constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[
            :, ::stride, ::stride
        ]

    def conv(x, filters, size, stride=1, groups=1, norm=False):
        bias = read_values(filters, 1, 1)
        scale, mean, variance = read_values(3, filters, 1, 1) if norm else (1, 0, 1 - 1e-6)
        kernel = read_values(groups, filters // groups, len(x) // groups, size, size)
        patches = extract_windows(x, size, stride, 0)
        y = np.einsum("goikl,girckl->gorc", kernel, patches.reshape(groups, -1, *patches.shape[1:]))
        return (np.concatenate(y) - mean) / np.sqrt(variance + 1e-6) * scale + bias

    first = conv(image, 8, 3, 2, norm=True)
    first *= np.tanh(np.logaddexp(0, first))
    x = conv(first, 16, 3, groups=8)
    x = first + 1 / (1 + np.exp(-conv((x / (1 + np.exp(-x)))[8:], 8, 3, groups=2)))
    x = np.maximum(x, 0.1 * x)
    x = extract_windows(extract_windows(x, 3, 2, -np.inf).max((3, 4)), 2, 1, -np.inf).max((3, 4))
    return conv(np.concatenate([x.repeat(2, 1).repeat(2, 2), first]), 6, 1)


@pytest.mark.parametrize("header", [(0, 2, 0, 5, 0), (0, 1, 0, 5)], ids=["20 bytes", "16 bytes"])
def test_every_kind_of_layer(header, tmp_path):
    values = write_model(tmp_path, header=header)
    image = np.random.default_rng(1).random((32, 64, 3))
    load_model(tmp_path).save(tmp_path / "m.keras")
    (raw,) = yolotf.load(tmp_path / "m.keras", "cpu").network(image[None].astype("float32"))
    expected = compute_small_cfg_in_numpy(image.transpose(2, 0, 1), values).transpose(1, 2, 0)
    assert_allclose(raw[0, :, :, 0], expected, atol=1e-4)


def test_bom_comments_spaces_and_letter_case_are_ignored(tmp_path):
    def parse_cfg(text):
        (tmp_path / "m.cfg").write_bytes(text.encode())
        net, layers = read_cfg(tmp_path / "m.cfg")
        return [(s.kind, {k: v for k, (_, v) in s.options.items()}) for s in (net, *layers)]

    reformatted = (
        SMALL_CFG.replace("=", " = ").replace(",", ", ").replace("[yolo]", "; head\n\n [YOLO]")
    )
    assert parse_cfg("\ufeff# mine\r\n" + reformatted.replace("\n", "  # why\r\n")) == parse_cfg(
        SMALL_CFG
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[dropout]", "[sam]", r"line 26, \[sam\]: not supported"),
        ("groups=8", "dilation=2", r"line 13, \[convolutional\]: dilation=2 is not supported"),
        ("groups=8", "gruops=8", "did you mean 'groups'"),
        ("groups=8", "groups=3", "groups=3 must divide"),
        ("groups=8", "groups=8\ngroups=4", "groups is given twice"),
        ("width=32", "width=32\nchannels=1", "channels=1 is not supported"),
        ("=mish", "=hardtan", "activation=hardtan is not supported"),
        ("from=0", "from=1", "layers of different shapes cannot be added"),
        ("from=0", "from=9", "from=9 is not an earlier layer"),
        ("layers=-1,0", "layers=-2,0", "different sizes cannot be concatenated"),
        ("filters=6", "filters=255", "need filters=6 in the layer before, not 255"),
        ("activation=linear", "activation=leaky", "must have activation=linear"),
        ("filters=16", "filters=many", "filters must be integers, got 'many'"),
        ("filters=16", "filters=32", "cannot be added|floats, but the cfg needs"),
    ],
)
def test_an_unsupported_cfg_is_rejected_with_the_cause(old, new, cause, tmp_path):
    write_model(tmp_path, SMALL_CFG.replace(old, new))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path)


@pytest.mark.parametrize("extra", [-1, 1])
def test_weights_of_another_length_are_rejected(extra, tmp_path):
    write_model(tmp_path, weight_count=WEIGHT_COUNT + extra)
    with pytest.raises(
        InputError, match=f"holds {WEIGHT_COUNT + extra} floats, but the cfg needs {WEIGHT_COUNT}"
    ):
        load_model(tmp_path)


def test_yolo_fastest(test_data):
    require_backend()
    stem = test_data / "darknet/yolo-fastest-1.1"
    detector = yolotf.load(
        f"{stem}.cfg", "cpu", weights=f"{stem}.weights", names=stem.parent / "coco.names"
    )
    golden = np.load(f"{stem}.opencv.npz")
    for h, grid in enumerate(detector.network(golden["image"][None] / np.float32(255))):
        assert_allclose(grid, golden[f"raw_{h}"].reshape(grid.shape), atol=1e-3)
    boxes, _, names = detector.detect(stem.parent / "photos/dog.jpg")
    assert yolotf.iou(boxes[names.index("dog")][None], [[130, 220, 315, 540]])[0, 0] > 0.5


def list_weighted_layers(network):
    """Return the layers with weights, in depth-first order from the outputs."""
    visited = {}
    stack = list(network.outputs)
    while stack:
        layer = stack.pop()._keras_history.operation
        if layer not in visited:
            visited[layer] = None
            stack += layer.input if isinstance(layer.input, list) else [layer.input]
    return [layer for layer in visited if layer.weights]


@pytest.mark.parametrize(
    ("name", "weight_count"),
    [
        ("yolov3", 62_001_757),
        ("yolov3-tiny", 8_858_734),
        pytest.param("yolov3-spp", 63_052_381, marks=pytest.mark.soak),
        pytest.param("yolov3-voc", 61_678_657, marks=pytest.mark.soak),
    ],
)
def test_the_yolov3_cfgs_are_the_built_in_models(name, weight_count, test_data):
    require_backend()
    from yolotf.models.darknet import build_darknet

    network, _ = build_darknet(read_cfg(test_data / f"darknet/{name}.cfg")[1])
    assert network.count_params() == weight_count
    if "tiny" not in name:
        assert network.spec.heads == build_coco_spec().heads
    built_in = yolotf.build_model(name.removesuffix("-voc"), network.spec)
    rng = np.random.default_rng(0)
    for cfg_layer, built_in_layer in zip(
        list_weighted_layers(network), list_weighted_layers(built_in), strict=True
    ):
        for a, b in zip(cfg_layer.weights, built_in_layer.weights, strict=True):
            if a.ndim == 1:
                a.assign(a + rng.uniform(0, 0.1, a.shape))
            b.assign(a)
    image = rng.random((1, 448 if "spp" in name else 64, 96, 3), np.float32)
    for actual, expected in zip(network(image), built_in(image), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * np.std(expected))
