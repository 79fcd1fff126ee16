"""The audit command."""

import json
import shutil

import label_writers
import numpy as np
from PIL import Image
from support import run_python

from yolotf.data import Dataset, Example
from yolotf.data.audit import audit_dataset
from yolotf.training.recipe import get_audit_setup
from yolotf.training.settings import Settings


def test_counts_problems_and_plots_without_a_framework(tmp_path):
    label_writers.write_voc_beside_images(data := tmp_path / "data")
    shutil.copy(data / "train/c.JPG", data / "val/d.JPG")
    label_writers.write_text(
        data / "val/d.xml",
        label_writers.build_voc_xml("d", [("cat", 1, 1, 9, 9), ("cow", 1, 1, 9, 9)]),
    )
    flags = "--data", data, "--json", tmp_path / "audit.json", "--out", tmp_path / "out"
    process = run_python("-X", "importtime", "-m", "yolotf.audit", *flags)
    assert process.returncode == 0
    assert not {"tensorflow", "keras"} & set(process.stderr.split())
    assert "d.xml, object 2: unknown class 'cow'" in process.stdout
    audit = json.loads((tmp_path / "audit.json").read_text(encoding="utf-8"))
    assert audit["splits"] == {
        "train": {"images": 3, "boxes": {"cat": 1, "hot dog": 2}},
        "val": {"images": 1, "boxes": {"cat": 1}},
    }
    assert [problem["kind"] for problem in audit["problems"]] == ["bad", "duplicate"]
    for name in "samples", "augmented", "sizes":
        assert np.asarray(Image.open(tmp_path / f"out/{name}.png")).std() > 10


def measure_coverage(boxes, **settings):
    example = Example(np.zeros((1280, 1280, 3), np.uint8), boxes, [0] * len(boxes))
    return audit_dataset(
        Dataset(["dot"], {"train": [example]}),
        lambda data: get_audit_setup(Settings(**settings), data),
    ).coverage


def test_unassigned_boxes_are_counted_and_a_larger_image_size_is_advised():
    boxes = [(x, y, x + 16, y + 16) for x in range(0, 320, 16) for y in range(0, 320, 16)]
    assert measure_coverage(boxes).unassigned <= 0.01  # At the size that training would choose.
    coverage = measure_coverage(boxes, image_size=320)
    assert coverage.unassigned > 0.3
    image_size = int(coverage.advice[0].split()[2].rstrip(","))
    assert measure_coverage(boxes, image_size=image_size).unassigned <= 0.01


def test_anchors_that_do_not_fit():
    coverage = measure_coverage([(0, 0, 800, 800), (900, 900, 940, 940)], anchors="8,8 12,12")
    assert (coverage.unassigned, coverage.far_from_anchors) == (0, 0.5)
    assert coverage.advice == ["omit --anchors: with fitted anchors, 0.0% would match none"]


def test_near_duplicates_and_ignore_regions_are_reported():
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8))
    splits = {
        split: [
            Example(np.asarray(texture.resize(size)), [(1, 1, 9, 9)], [0], ignore_boxes=regions)
        ]
        for split, size, regions in [("val", (96, 64), [(20, 20, 40, 40)]), ("test", (60, 40), [])]
    }
    audit = audit_dataset(Dataset(["a"], splits), lambda data: get_audit_setup(Settings(), data))
    assert audit.to_json()["ignore_regions"] == {"val": 1, "test": 0}
    assert "it is in test, and an array in val is a copy" in str(audit)
