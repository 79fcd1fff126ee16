"""Average precision: the right value for each known fault, and agreement with pycocotools."""

from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import yoloref
from yolotf.data import Dataset, Example, load_dataset
from yolotf.evaluation.coco import METRICS, compute_coco_metrics
from yolotf.evaluation.results_file import get_category_ids
from yolotf.inference.results import Detections

PIXELS = np.zeros((400, 400, 3), np.uint8)
A, B, INSIDE_B = (10, 10, 50, 50), (100, 100, 200, 200), (110, 110, 140, 140)


def compute_metrics(examples, detections, classes=("cat",)):
    examples = load_dataset(Dataset(classes, {"test": examples})).splits["test"]
    return compute_coco_metrics(examples, detections, classes)


def make_example(*boxes, **fields):
    return Example(PIXELS, boxes, [0] * len(boxes), **fields)


def make_detections(*scored):
    boxes = np.array([box for box, _ in scored], float).reshape(-1, 4)
    return Detections(boxes, np.array([score for _, score in scored]), ["cat"] * len(scored))


@pytest.mark.parametrize(
    ("examples", "detections", "ap"),
    [
        # COCO samples recall at 101 points, and 11 of them are at most 0.1.
        pytest.param(
            [make_example(A), make_example(*[B] * 9)],
            [make_detections((A, 1)), make_detections()],
            11 / 101,
            id="pooled over images",
        ),
        pytest.param(
            [make_example(A, id=0)], [make_detections((A, 0.1))], 1, id="a low score, and id 0"
        ),
        pytest.param(
            [make_example(), make_example(A)],
            [make_detections((B, 0.9)), make_detections((A, 0.8))],
            0.5,
            id="empty image",
        ),
        pytest.param(
            [make_example(A, B, difficult=[0, 1])],
            [make_detections((A, 0.5))],
            1,
            id="difficult missed",
        ),
        pytest.param(
            [make_example(A, B, difficult=[0, 1])],
            [make_detections((B, 0.9), (A, 0.5))],
            1,
            id="difficult hit",
        ),
        pytest.param(
            [make_example(A, B, difficult=[0, 1])],
            [make_detections((INSIDE_B, 0.9), (A, 0.5))],
            0.5,
            id="not a crowd",
        ),
        pytest.param(
            [make_example(A, B, crowd=[0, 1])],
            [make_detections((INSIDE_B, 0.9), (A, 0.5))],
            1,
            id="in a crowd",
        ),
        pytest.param([make_example(A)], [make_detections()], 0, id="nothing found"),
    ],
)
def test_known_values(examples, detections, ap):
    result = compute_metrics(examples, detections)
    assert result["AP"] == pytest.approx(ap) == result["classes"]["cat"]["AP50"]


def test_darknet_class_names_get_the_category_ids_of_the_data_set():
    data = Dataset(["couch", "TV"], {"test": [Example(PIXELS, [A, B], [0, 1])]})
    for dataset_ids, ids in ({}, (1, 0)), ({"couch": 63, "TV": 72}, (72, 63)):
        read = load_dataset(
            replace(data, category_ids=dataset_ids), classes=["tvmonitor", "dog", "sofa"]
        )
        assert read.splits["test"][0].labels.tolist() == [2, 0]
        assert get_category_ids(read) == dict(zip(["tvmonitor", "sofa"], ids, strict=True))


def test_images_without_required_boxes_give_minus_one():
    for example in make_example(), make_example(A, crowd=[1]):
        assert compute_metrics([example], [make_detections()])["AP"] == -1


def test_agreement_with_pycocotools():
    rng, classes = np.random.default_rng(0), ("a", "b", "c")
    examples, detections, annotations, results = [], [], [], []
    for image in range(1, 30):
        xywh = np.column_stack([rng.uniform(0, 200, (6, 2)), rng.uniform(10, 150, (6, 2))])
        predictions = np.abs(np.repeat(xywh, 2, axis=0) + rng.normal(0, 5, (12, 4)))
        labels, crowd, scores = rng.integers(3, size=6), rng.random(6) < 0.1, rng.random(12)
        predicted = np.where(rng.random(12) < 0.8, np.repeat(labels, 2), 0)
        examples.append(Example(PIXELS, yoloref.convert(xywh, "xywh", "xyxy"), labels, crowd=crowd))
        detections.append(
            Detections(
                yoloref.convert(predictions, "xywh", "xyxy"),
                scores,
                [classes[c] for c in predicted],
            )
        )
        for box, label, is_crowd in zip(
            xywh.tolist(), labels.tolist(), crowd.tolist(), strict=True
        ):
            item = {
                "id": len(annotations) + 1,
                "image_id": image,
                "category_id": label,
                "bbox": box,
            }
            annotations.append(item | {"area": box[2] * box[3], "iscrowd": is_crowd})
        results += np.column_stack([[image] * 12, predictions, scores, predicted]).tolist()
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": i} for i in range(1, 30)],
        "categories": [{"id": i} for i in range(3)],
        "annotations": annotations,
    }
    coco.createIndex()
    reference = COCOeval(coco, coco.loadRes(np.array(results)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    actual = compute_metrics(examples, detections, classes)
    assert [actual[key] for key in METRICS] == pytest.approx(reference.stats, abs=1e-9)
