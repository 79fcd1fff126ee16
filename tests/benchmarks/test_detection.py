"""COCO evaluation time, against pycocotools."""

import contextlib
import io
import json

import numpy as np
import pytest

from yolotf.evaluation import evaluate_results


@pytest.fixture(scope="module")
def coco_files(tmp_path_factory):
    """5,000 images with 7 ground-truth boxes and 100 detections each, of 80 classes."""
    rng = np.random.default_rng(1)
    directory = tmp_path_factory.mktemp("evaluation")
    gt_boxes = rng.uniform(10, 230, (5000, 7, 4)).round(2)
    labels = rng.integers(80, size=(5000, 7))
    gt_indices = rng.integers(7, size=(5000, 100))
    predictions = np.take_along_axis(gt_boxes, gt_indices[..., None], 1) * rng.uniform(
        0.8, 1.2, (5000, 100, 4)
    )
    predicted_labels = np.take_along_axis(labels, gt_indices, 1)
    predicted_labels[:, 30:] = rng.integers(80, size=(5000, 70))

    def make_records(boxes, labels):
        for i, (rows, classes) in enumerate(
            zip(boxes.round(2).tolist(), labels.tolist(), strict=True)
        ):
            for box, label in zip(rows, classes, strict=True):
                yield {"image_id": i, "category_id": label, "bbox": box}

    annotations = {
        "info": {},
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i in range(5000)
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(80)],
        "annotations": [
            r | {"id": i, "area": r["bbox"][2] * r["bbox"][3], "iscrowd": 0}
            for i, r in enumerate(make_records(gt_boxes, labels), 1)
        ],
    }
    (directory / "val.json").write_text(json.dumps(annotations))
    detections = [
        r | {"score": round(rng.random(), 6)} for r in make_records(predictions, predicted_labels)
    ]
    (directory / "detections.txt").write_text(json.dumps(detections))
    return directory / "detections.txt", directory / "val.json", []


def evaluate_with_pycocotools(results, labels):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    peer = COCOeval(coco := COCO(labels), coco.loadRes(str(results)), "bbox")
    peer.evaluate()
    peer.accumulate()
    peer.summarize()
    return {"AP": peer.stats[0]}


@pytest.mark.parametrize("contender", ["yolotf", "pycocotools"])
def test_coco_evaluation(benchmark, contender, coco_files):
    """From the two files to the metrics. Ours adds VOC's APs, the best F1 and the confusion."""
    benchmark.group = "COCO evaluation, 5,000 images × 100 detections"
    *files, measured_aps = coco_files
    evaluate, rounds = (
        (evaluate_results, 3) if contender == "yolotf" else (evaluate_with_pycocotools, 1)
    )
    with contextlib.redirect_stdout(io.StringIO()):
        measured_aps.append(benchmark.pedantic(evaluate, files, rounds=rounds)["AP"])
    assert measured_aps[-1] == pytest.approx(measured_aps[0], abs=1e-6)
