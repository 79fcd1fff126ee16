"""Both implementations against numbers that the original implementations produced."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from yoloref import PRESETS, HeadSpec

GOLDEN = Path(__file__).parents[1] / "fixtures/golden"
DARKNET, PORTS = (sorted((GOLDEN / name).glob("*.npz")) for name in ("darknet", "ports"))


def read_golden(path):
    file = np.load(path)
    spec = HeadSpec(file["anchors"], file["masks"], file["strides"], file["num_classes"])
    return file, spec, [file[f"raw_{h}"] for h in range(len(spec.heads))]


def test_no_golden_file_is_missing():
    assert (len(DARKNET), len(PORTS)) == (12, 3)


@pytest.mark.parametrize("path", DARKNET, ids=lambda path: path.stem)
def test_darknet_gradient_and_boxes(impl, path):
    file, spec, raw = read_golden(path)
    config = replace(PRESETS["darknet"], ignore_threshold=file["ignore_threshold"])
    _, grads = impl.loss_and_grad(raw, file["boxes"], file["labels"], spec, config)
    for h, (grad, decoded) in enumerate(zip(grads, impl.decode(raw, spec), strict=True)):
        assert_allclose(grad, -file[f"delta_{h}"], rtol=0, atol=1e-5)
        boxes = file[f"decoded_{h}"]
        largest = np.abs(boxes).max(axis=-1, keepdims=True)
        assert_allclose(decoded[..., :4] / largest, boxes / largest, rtol=0, atol=1e-5)


@pytest.mark.parametrize("preset", ["keras-yolo3", "yolov3-tf2", "ultrayolo"])
@pytest.mark.parametrize("path", PORTS, ids=lambda path: path.stem)
def test_port_loss_and_gradient(impl, path, preset):
    file, spec, raw = read_golden(path)
    terms, grads = impl.loss_and_grad(raw, file["boxes"], file["labels"], spec, PRESETS[preset])
    name = preset.replace("-", "_")
    assert_allclose(terms.total, file[f"{name}_loss"], rtol=1e-5)
    for h, grad in enumerate(grads):
        assert_allclose(grad, file[f"{name}_grad_{h}"], rtol=0, atol=1e-5)


def test_the_ultrayolo_tutorial(impl):
    widths, heights = [5, 10, 15, 20, 25, 30, 35, 40, 45], [14, 16, 21, 21, 26, 39, 41, 45, 47]
    masks = [[6, 7, 8], [3, 4, 5], [0, 1, 2]]
    spec = HeadSpec(np.transpose([widths, heights]), masks, [128, 64, 32], num_classes=3)
    boxes = np.zeros((2, 2, 4))
    boxes[0, 0] = 0.86732817, 0.36640626, 0.9580156, 0.45892185
    boxes[0, 1] = 0.8681094, 0.48279685, 0.9980469, 0.6025
    boxes[1, 0] = 0.09103125, 0.06715625, 0.9980469, 0.65957814
    labels = [[0, 1], [2, -1]]
    config = replace(PRESETS["ultrayolo-tutorial"], head_weights=(1, 0, 0))

    y_true = impl.encode(512 * boxes, labels, spec, (512, 512), config)
    assert [y.shape for y in y_true] == [(2, 4, 4, 3, 8), (2, 8, 8, 3, 8), (2, 16, 16, 3, 8)]
    raw = [np.zeros_like(y) for y in y_true]
    terms = impl.loss(raw, 512 * boxes, labels, spec, config)
    assert_allclose(terms.total, [35.51542, 47.17279], rtol=1e-6)
    for grid in impl.decode(raw, spec):
        assert_allclose(grid[..., :4].mean(), 256, rtol=1e-6)
