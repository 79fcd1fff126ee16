"""Likely label errors, and the plot of the worst images."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from yolotf.data import Example
from yolotf.evaluation import compute_metrics
from yolotf.evaluation.confusion import Matching
from yolotf.inference.results import Detections

CLASSES = list("abc")


def make_row_of_boxes(label_offset):
    boxes = np.array([[x, 10, x + 30, 50] for x in range(0, 240, 40)], float)
    labels = np.arange(6) % 3
    flags = np.zeros(6, bool)
    pixels = np.zeros((60, 240, 3), np.uint8)
    example = Example(pixels, boxes, (labels + label_offset) % 3, flags, flags, np.ones(6))
    return example, Detections(boxes, np.full(6, 0.9), [CLASSES[label] for label in labels])


def test_labels_that_are_off_by_one_are_reported():
    example, detections = make_row_of_boxes(1)
    (note,) = compute_metrics([example], [detections], CLASSES)["notes"]
    assert "off by one (+1)" in note


def test_wrong_and_missing_labels_are_reported():
    example, detections = make_row_of_boxes(0)
    assert compute_metrics([example], [detections], CLASSES)["suspects"] == []
    example.labels[0] = 1
    example = example._replace(**{key: getattr(example, key)[:-1] for key in example._fields[1:6]})
    metrics = compute_metrics([example], [detections], CLASSES)
    causes = [suspect["cause"] for suspect in metrics["suspects"]]
    assert (causes, metrics["notes"]) == (["this a is labelled b", "this c has no label"], [])


def test_the_worst_image_comes_first_with_each_outcome():
    perfect, detections = make_row_of_boxes(0)
    mislabelled = perfect._replace(labels=np.array([1, 1, 2, 0, 1, 2]))
    matching = Matching(
        [perfect, mislabelled], [detections, detections.take(range(5))], CLASSES, 0.5
    )
    ground_truth, detected = matching.build_worst_panels(1)
    assert ground_truth.outcomes == ["missed", *["correct"] * 4, "missed"]
    assert detected.outcomes == ["false positive", *["correct"] * 4]


@pytest.mark.filterwarnings("error:Glyph")
def test_class_names_in_any_script_are_plotted(tmp_path):
    example, detections = make_row_of_boxes(0)
    names = ["猫", "кошка", "بقرة"]
    compute_metrics(
        [example], [replace(detections, names=names * 2)], names, output_directory=tmp_path
    )
    assert np.asarray(Image.open(tmp_path / "worst.png")).std() > 10
