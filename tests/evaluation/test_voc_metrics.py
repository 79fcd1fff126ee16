"""VOC's average precision, the best F1, the confusion matrix, and results files."""

import json
import time

import numpy as np
import pytest
from label_writers import build_voc_xml, write_text
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import TINY_MODEL, require_backend

import yoloref
from yolotf import evaluate
from yolotf.data import Dataset, Example, load_dataset
from yolotf.errors import InputError
from yolotf.evaluation import compute_metrics, evaluate_results, evaluate_run
from yolotf.evaluation.coco import METRICS
from yolotf.inference.results import Detections

A, B, C = (10, 10, 50, 50), (100, 100, 200, 200), (300, 300, 340, 340)
CLASSES = "cat", "$dog_$"


def score_images(*images, iou=0.5, out=None, **flags):
    """Each image is its ground truth (box, label) and its detections (box, label, score)."""
    pixels = np.zeros((400, 400, 3), np.uint8)
    ground_truth = [
        Example(pixels, [t[0] for t in ts], [t[1] for t in ts], **flags) for ts, _ in images
    ]
    detections = [
        Detections(
            np.reshape([d[0] for d in ds], (-1, 4)),
            np.array([d[2] for d in ds]),
            [CLASSES[d[1]] for d in ds],
        )
        for _, ds in images
    ]
    return compute_metrics(
        load_dataset(Dataset(CLASSES, {"test": ground_truth})).splits["test"],
        detections,
        CLASSES,
        iou,
        out,
    )


@pytest.mark.parametrize(
    ("images", "flags", "all_point", "eleven_point"),
    [
        ([([(A, 0)], [(A, 0, 1)]), ([(B, 0)] * 9, [])], {}, 0.1, 2 / 11),
        ([([(A, 0)], [(A, 0, 0.1)])], {"id": 0}, 1, 1),
        ([([], [(B, 0, 0.9)]), ([(A, 0)], [(A, 0, 0.8)])], {}, 0.5, 0.5),
        ([([(A, 0), (B, 0)], [(A, 0, 0.5)])], {"difficult": [0, 1]}, 1, 1),
        (
            [([(A, 0), (B, 0)], [(B, 0, 0.9), (B, 0, 0.8), (A, 0, 0.5)])],
            {"difficult": [0, 1]},
            1,
            1,
        ),
        ([([(A, 0), (B, 0)], [(A, 0, 0.5)])], {"crowd": [0, 1]}, 1, 1),
        ([([(A, 0), (B, 0)], [(A, 0, 0.9), (A, 0, 0.8), (B, 0, 0.7)])], {}, 5 / 6, 28 / 33),
        ([([(A, 0)], [(A, 1, 0.9)])], {}, 0, 0),
        ([([(A, 0)], [])], {}, 0, 0),
    ],
    ids=[
        "pooled",
        "low-score",
        "empty-image",
        "difficult",
        "difficult-hit",
        "crowd",
        "twice",
        "other-class",
        "none",
    ],
)
def test_known_values(images, flags, all_point, eleven_point):
    metrics = score_images(*images, **flags)
    assert (metrics["VOC_AP"], metrics["VOC07_AP"]) == pytest.approx((all_point, eleven_point))


def test_padillas_example(test_data):
    def read_rows(path):
        return np.array([line.split()[1:] for line in path.read_text().splitlines() if line], float)

    images, root = [], test_data / "metrics/voc_padilla7"
    for path in sorted((root / "groundtruths").glob("*.txt")):
        ground_truth, detections = read_rows(path), read_rows(root / "detections" / path.name)
        true, predicted = (
            yoloref.convert(r[:, -4:], "xywh", "xyxy").tolist() for r in (ground_truth, detections)
        )
        images.append(
            (
                [(b, 0) for b in true],
                [(b, 0, s) for b, s in zip(predicted, detections[:, 0], strict=True)],
            )
        )
    metrics = score_images(*images, iou=0.3)
    assert (metrics["VOC_AP"], metrics["VOC07_AP"]) == pytest.approx((0.245687, 0.268398), abs=1e-6)


def test_best_f1_confusion_and_plots(tmp_path):
    first = [(A, 0), (B, 1), (C, 1)], [(A, 0, 0.9), (B, 0, 0.8), (C, 1, 0.6129), (C, 0, 0.2)]
    metrics = score_images(first, ([(A, 1)], [(B, 1, 0.7)]), out=tmp_path)
    # From 0.612 up, cats have precision 1/2 and recall 1; dogs 1/2 and 1/3.
    best = {"score": 0.612, "F1": (2 / 3 + 2 / 5) / 2, "precision": 1 / 2, "recall": 2 / 3}
    assert metrics["best_F1"] == pytest.approx(best)
    assert metrics["confusion"]["counts"] == [[1, 0, 0], [1, 1, 1], [0, 1, 0]]
    assert all(
        Image.open(tmp_path / f"{n}.png").width > 400 for n in ("precision-recall", "confusion")
    )


def test_the_official_coco_results_file(test_data, tmp_path):
    root = test_data / "metrics/coco_official"
    results = root / "instances_val2014_fakebbox100_results.json"
    flags = "--results", results, "--data", root / "instances_val2014_100.json"
    evaluate.main([*map(str, flags), "--json", str(tmp_path / "ap.json")])
    actual, expected = (
        json.loads(p.read_text()) for p in (tmp_path / "ap.json", root / "expected.json")
    )
    assert {key: actual[key] for key in METRICS} == pytest.approx(expected["stats"], abs=1e-6)


def test_pycocotools_accepts_our_detections(tmp_path):
    require_backend()
    import yolotf

    detector, rng, annotations = yolotf.load(TINY_MODEL, "cpu"), np.random.default_rng(0), []
    ids = dict(zip(detector.classes, (90, 7, 33), strict=True))
    for image in 40, 5:
        Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype="uint8")).save(
            tmp_path / f"{image}.png"
        )
        boxes, _, names = detector.detect(tmp_path / f"{image}.png")
        for box, name in zip(
            yoloref.convert(boxes, "xyxy", "xywh").tolist()[:20:3], names[::3], strict=False
        ):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image,
                "category_id": ids[name],
                "bbox": box,
            }
            annotations.append(annotation | {"area": box[2] * box[3], "iscrowd": 0})
    file = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.png", "width": 64, "height": 64} for i in (40, 5)],
        "categories": [{"id": i, "name": name.upper()} for name, i in ids.items()],
        "annotations": annotations,
    }
    labels, detections = tmp_path / "test.json", tmp_path / "out/found.json"
    write_text(labels, json.dumps(file))
    actual = evaluate_run(TINY_MODEL, labels, device="cpu", detections=detections)
    reference = COCOeval(coco := COCO(labels), coco.loadRes(str(detections)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.1 < actual["AP"] == pytest.approx(reference.stats[0], abs=1e-6)
    assert evaluate_results(detections, labels)["AP"] == pytest.approx(actual["AP"], abs=1e-6)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"image_id": "007", "category_id": 0}, None),
        ({"image_id": 7, "category": "Cat"}, None),
        ({"image_id": 7.0, "category_id": 0.0}, None),
        ({"image_id": 7, "category_id": 0, "score": "nan"}, "record 1: the score"),
        ({"image_id": 1, "file_name": "007.jpg", "category_id": 0}, None),
        ({"image_id": 1, "category_id": 0}, "record 1: the image 1 is not"),
        ({"image_id": 7, "category_id": 2}, "record 1: the class 2 is not"),
        ({"image_id": 7, "category_id": 1}, "seem to count from 1"),
        ({"image_id": 7, "category": "dog"}, "none of its classes"),
        ({"image_id": 7, "category_id": 0, "bbox": [9, 9, -8, -8]}, "record 1: bbox"),
        ({"image_id": 7, "category_id": 0, "score": "high"}, r"\$\[0\].score"),
    ],
)
def test_results_for_labels_with_no_ids(record, cause, tmp_path):
    write_text(tmp_path / "voc/007.xml", build_voc_xml("007", [("cat", 1, 1, 9, 9)]))
    write_text(tmp_path / "found.json", json.dumps([{"bbox": [1, 1, 8, 8], "score": 1} | record]))
    if cause is None:
        assert evaluate_results(tmp_path / "found.json", tmp_path / "voc")["AP"] == pytest.approx(1)
        return
    with pytest.raises(InputError, match=cause):
        evaluate_results(tmp_path / "found.json", tmp_path / "voc")


INSIDE_B = (110, 110, 140, 140)


@pytest.mark.parametrize("label", [0, 1])
def test_a_detection_in_an_ignore_region_is_no_false_positive(label, tmp_path):
    image = [(A, 0), (C, 1)], [(INSIDE_B, label, 0.9), (A, 0, 0.8), (C, 1, 0.8)]
    without = score_images(image)
    assert (without["AP"], without["VOC_AP"], len(without["suspects"])) == (0.75, 0.75, 1)
    metrics = score_images(image, ignore_boxes=[B], out=tmp_path)
    assert (metrics["AP"], metrics["VOC_AP"], metrics["best_F1"]["F1"]) == pytest.approx((1, 1, 1))
    assert metrics["confusion"]["counts"] == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert metrics["suspects"] == []


@pytest.mark.parametrize("label", [0, 1])
def test_a_detection_in_a_crowd_is_no_false_positive(label):
    image = [(A, 0), (C, 1), (B, 0)], [(INSIDE_B, label, 0.9), (A, 0, 0.8), (C, 1, 0.8)]
    metrics = score_images(image, crowd=[0, 0, 1])
    assert (metrics["VOC_AP"], metrics["suspects"]) == (1, [])
    assert metrics["confusion"]["counts"] == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    # In pycocotools, which the COCO metrics must equal, a crowd applies to its own class only.
    assert metrics["AP"] == pytest.approx(0.75 if label else 1)


def test_an_ignore_region_hides_no_labelled_object_and_nothing_outside_it():
    mostly_outside = (180, 100, 280, 200)
    image = [(INSIDE_B, 0)], [(mostly_outside, 0, 0.9), (INSIDE_B, 0, 0.8)]
    metrics = score_images(image, ignore_boxes=[B])
    assert (metrics["AP"], metrics["VOC_AP"]) == pytest.approx((0.5, 0.5))
    assert metrics["confusion"]["counts"] == [[1, 0, 0], [0, 0, 0], [1, 0, 0]]


def test_time_grows_linearly_with_the_classes():
    def measure_seconds(class_count):
        classes = [f"class {label}" for label in range(class_count)]
        examples = [Example(np.zeros((64, 64, 3), "u1"), [A], [i]) for i in range(class_count)]
        examples = load_dataset(Dataset(classes, {"test": examples})).splits["test"]
        detections = [Detections(np.array([A], float), np.ones(1), [name]) for name in classes]
        start = time.process_time()
        metrics = compute_metrics(examples, detections, classes)
        seconds = time.process_time() - start
        assert metrics["AP"] == pytest.approx(1)
        assert np.trace(metrics["confusion"]["counts"]) == min(class_count, 1250)
        return seconds

    measure_seconds(10)
    assert measure_seconds(2000) < 20 * measure_seconds(200)
