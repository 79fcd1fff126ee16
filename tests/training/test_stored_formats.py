"""Models and runs that a released version wrote still detect and resume as they did."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import TINY_MODEL, require_backend

import yolotf
from yoloref import PRESETS
from yoloref.families import config_from_json
from yolotf.errors import InputError
from yolotf.training.checkpoint import read_checkpoint
from yolotf.training.recipe import LOSS
from yolotf.training.settings import Settings
from yolotf.training.training_data import load_training_data


def assert_detections_equal(detections, expected):
    assert detections.names == expected["names"]
    assert_allclose(detections.boxes, expected["boxes"], atol=1e-3)
    assert_allclose(detections.scores, expected["scores"], atol=1e-5)


def test_a_model_of_format_1_detects_as_it_did():
    require_backend()
    pixels = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype="uint8")
    detections = yolotf.load(TINY_MODEL, "cpu").detect(
        pixels, limit=3, merge=False, multi_label=True
    )
    assert_detections_equal(detections, json.loads(TINY_MODEL.with_suffix(".json").read_text()))


def test_a_run_of_format_3_detects_as_it_did(copy_stored_run):
    require_backend()
    root = copy_stored_run(3)
    expected = json.loads((root / "expected.json").read_text())
    image = root / "data" / expected["image"]
    detections = yolotf.load(root / "run", "cpu").detect(image, 0, limit=3, multi_label=True)
    assert_detections_equal(detections, expected)


def test_a_run_of_format_3_keeps_a_split_that_a_new_run_would_not_make(copy_stored_run):
    root = copy_stored_run(3)
    state = read_checkpoint(root / "run/checkpoint.npz").state
    new, resumed = (
        [
            Path(e.image).name
            for e in load_training_data(Settings(data=root / "data"), s).splits["val"]
        ]
        for s in (None, state)
    )
    assert resumed == json.loads((root / "expected.json").read_text())["validation_images"]
    assert ("image8.jpg" in new) == ("image8_resized.jpg" in new)


def test_a_run_of_format_3_resumes_on_labels_that_are_now_read_differently(copy_stored_run):
    """The class order changes, and an image of each split loses a box."""
    root = copy_stored_run(3)
    state = read_checkpoint(root / "run/checkpoint.npz").state
    path = root / "data/annotations.json"
    coco = json.loads(path.read_text())
    for item in coco["annotations"]:
        item["category_id"] = 4 - item["category_id"]
    for item in coco["categories"]:
        item["id"] = 4 - item["id"]
    path.write_text(json.dumps(coco))
    settings = Settings(data=root / "data", out=root / "run")
    assert load_training_data(settings, state).classes[0] == "ellipse"

    for image_id in 0, 3:
        coco["annotations"].remove(
            next(a for a in coco["annotations"] if a["image_id"] == image_id)
        )
    path.write_text(json.dumps(coco))
    with pytest.raises(InputError, match=r"2 images differ.*--skip-bad-labels"):
        load_training_data(settings, state)
    splits = load_training_data(replace(settings, skip_bad_labels=True), state).splits
    assert sorted(Path(e.image).name for e in splits["val"]) == ["image3.jpg", "image8.jpg"]
    assert len(splits["train"]) == 12


@pytest.mark.parametrize(
    ("format_number", "config", "first_loss"),
    [(1, LOSS, 278.71), (3, PRESETS["yolo11-8.4.190"], 25.31)],
)
def test_a_stopped_run_resumes_to_the_same_weights(
    format_number, config, first_loss, copy_stored_run, read_state, read_weights
):
    """See the README of the golden files for what each run contains."""
    require_backend()
    root = copy_stored_run(format_number)
    assert yolotf.load(root / "run", "cpu").classes == ("ellipse", "rectangle", "triangle")
    run = yolotf.fit(root / "data", out=root / "run", resume=True)
    assert_allclose(read_weights(run), np.load(root / "final_weights.npy"), atol=1e-4)
    assert config_from_json(read_state(run).loss) == config
    history = read_state(run).history
    assert history[0]["loss"] == pytest.approx(first_loss, abs=0.01)
    assert history[-1]["step"] == 12
