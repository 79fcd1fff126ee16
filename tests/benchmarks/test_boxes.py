"""IoU and NMS, validation included."""

from functools import partial

import pytest

import yoloref

CONTENDERS = ["yoloref", "powerboxes", "torchvision"]
PEERS = {  # The names in powerboxes and in torchvision.
    "iou": ("iou_distance", "box_iou"),
    "giou": ("giou_distance", "generalized_box_iou"),
    "diou": ("diou_distance", "distance_box_iou"),
    "ciou": ("ciou_distance", "complete_box_iou"),
}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("kind", "rows", "cols"),
    [("iou", 10, 10), ("iou", 2000, 2000), ("iou", 8400, 37), *((k, 100, 100) for k in PEERS)],
)
def test_iou(benchmark, make_boxes, contender, dtype, kind, rows, cols):
    benchmark.group = f"{kind}, {rows}×{cols}, {dtype}"
    a, b = make_boxes(rows, dtype)[0], make_boxes(cols, dtype, seed=1)[0]
    if contender == "yoloref":
        function = partial(yoloref.iou, kind=kind)
    elif contender == "powerboxes":
        function = getattr(pytest.importorskip(contender), PEERS[kind][0])
    else:
        function = getattr(pytest.importorskip(contender).ops, PEERS[kind][1])
        a, b = map(pytest.importorskip("torch").from_numpy, (a, b))
    assert function(a, b).shape == (rows, cols)
    benchmark(function, a, b)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(("count", "clustered"), [(1000, False), (10_000, False), (3700, True)])
def test_nms(benchmark, make_boxes, contender, count, clustered):
    benchmark.group = f"NMS, {count} {'clustered ' * clustered}boxes"
    boxes, scores = make_boxes(count, clustered=clustered)
    ours = partial(yoloref.nms, boxes, scores, 0.5)
    if contender == "yoloref":
        call = ours
    elif contender == "powerboxes":
        call = partial(pytest.importorskip(contender).nms, boxes, scores, 0.5, 0)
    else:
        tensors = map(pytest.importorskip("torch").from_numpy, (boxes, scores.astype(boxes.dtype)))
        call = partial(pytest.importorskip(contender).ops.nms, *tensors, 0.5)
    kept = len(ours())
    assert len(benchmark(call)) == kept
