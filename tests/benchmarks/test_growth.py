"""Time, and NumPy's peak memory, for a job and for one ten times its size."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from support import build_coco_spec

import yoloref
from yolotf.data import Example
from yolotf.evaluation import compute_metrics
from yolotf.inference.results import Detections


def iou(make_boxes, times):
    return partial(yoloref.iou, make_boxes(2000 * times)[0], make_boxes(2000)[0])


def nms(make_boxes, times):
    """Ten times the boxes on ten times the area."""
    boxes, scores = make_boxes(10_000 * times)
    boxes[:, ::2] += 416 * (np.arange(len(boxes)) % times)[:, None]
    return partial(yoloref.nms, boxes, scores, 0.5)


def loss(make_boxes, times):
    spec, rng, batch = build_coco_spec(80), np.random.default_rng(0), 8 * times
    raw = [rng.standard_normal((batch, *s), np.float32) for s in spec.grid_shapes((416, 416))]
    boxes, labels = (
        make_boxes(20 * batch)[0].reshape(batch, 20, 4),
        rng.integers(80, size=(batch, 20)),
    )
    return partial(yoloref.loss_and_grad, raw, boxes, labels, spec)


def evaluation(make_boxes, times):
    classes, examples, detections = [*map(str, range(80))], [], []
    for seed in range(5000 * times):
        boxes, scores = make_boxes(100, float, seed, clustered=True)
        labels = (np.arange(100) + seed) % 80
        never, areas = np.zeros(7, bool), np.full(7, 2000.0)
        examples.append(Example(f"{seed}.jpg", boxes[:7], labels[:7], never, never, areas))
        detections.append(Detections(boxes + 1, scores, [classes[label] for label in labels]))
    return partial(compute_metrics, examples, detections, classes)


@pytest.mark.parametrize("contender", ["once", "ten times"])
@pytest.mark.parametrize("job", [iou, nms, loss, evaluation])
def test_growth(benchmark, make_boxes, job, contender):
    benchmark.group = f"growth of {job.__name__}"
    call = job(make_boxes, 1 if contender == "once" else 10)
    assert len(benchmark.pedantic(call, rounds=1 if job is evaluation else 5, warmup_rounds=1))
    tracemalloc.start()
    call()
    benchmark.extra_info["MiB"] = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
