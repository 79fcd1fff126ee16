"""The judge verifies every correct deployment, and names each fault of the others."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import probe_pipelines as pipelines
import pytest
from probe_pipelines import FAULTS, NON_SQUARE, SQUARE, detect_objects, judge_items, list_kinds

from yolocheck.probe.detections import read_detections
from yolocheck.probe.judge import judge_detections
from yolocheck.probe.make import build_model_spec, make_probe
from yolocheck.probe.manifest import ProbeError, ProbeManifest
from yolocheck.probe.plot import list_marks

pytestmark = pytest.mark.xdist_group("probe")
FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.mark.parametrize(("index", "name"), list(enumerate(pipelines.CORRECT_OPTIONS)))
def test_a_correct_deployment_is_verified(index, name, get_probe):
    options = pipelines.CORRECT_OPTIONS[name]
    assert list_kinds(get_probe(pipelines.ALL_LAYOUTS[index % 4]), options) == []
    assert list_kinds(get_probe("yolov8", NON_SQUARE), options) == []


@pytest.mark.parametrize(("index", "name"), list(enumerate(FAULTS)))
def test_a_fault_gets_its_kind_and_no_other(index, name, get_probe):
    fault = FAULTS[name]
    layout = fault.layouts[index % len(fault.layouts)]
    probe = get_probe("yolov8", NON_SQUARE) if fault.needs_non_square else get_probe(layout)
    faults = judge_items(probe, detect_objects(probe, fault.options)).faults
    assert [reported.kind for reported in faults] == [fault.kind]
    if fault.kind == "offset":
        assert faults[0].input_pixels == pytest.approx(1, abs=0.6)


@pytest.mark.parametrize(
    "names",
    [
        ("EXIF ignored", "overlap not clamped"),
        ("padding kept", "no NMS", "channels swapped"),
        ("wrong memory order", "classes from 1", "corners to NMS"),
        ("blue padding", "objectness as score"),
        ("sigmoid again", "objectness ignored"),
        ("corners reported", "clipped to swapped sides"),
    ],
    ids=", ".join,
)
def test_faults_do_not_hide_each_other(names, get_probe):
    options = {key: value for name in names for key, value in FAULTS[name].options.items()}
    assert list_kinds(get_probe("yolov5"), options) == sorted(FAULTS[name].kind for name in names)


@pytest.mark.soak
def test_random_pairs_of_faults_get_both_kinds(get_probe):
    assert len(pipelines.measure_fault_pairs(get_probe, 100, seed=0)) <= 10


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"decode_anchors": True}, "yolov5-undecoded"), ({"denormalize": True}, "--format litert")],
)
def test_an_output_read_in_another_layout_names_that_layout(options, advice, get_probe):
    probe = get_probe("yolov5")
    (fault,) = judge_items(probe, detect_objects(probe, options | {"clip": False})).faults
    assert fault.kind == "layout"
    assert advice in fault.cause


def test_boxes_of_no_known_pipeline_get_no_cause(get_probe):
    options = {"map_back": lambda b, g, p: (b - p) / g + 90 * np.sin(b)}
    assert list_kinds(get_probe("yolov8"), options) == ["misplaced"]


@pytest.mark.parametrize("layout", ["yolov5", "yolo26"])
def test_one_class_shows_faults_by_boxes_alone(layout, get_probe):
    probe = get_probe(layout, class_count=1)
    assert list_kinds(probe, {}) == []
    options = {"swap_channels": True, "normalize": lambda x: x * 255}
    assert list_kinds(probe, options) == ["channels", "input_too_large"]


def test_a_batch_shows_an_output_of_the_wrong_image(tmp_path):
    make_probe(dataclasses.replace(build_model_spec("yolov8", SQUARE, 20), batch_size=3), tmp_path)
    probe = pipelines.load_probe(tmp_path)
    assert list_kinds(probe, {"batch_size": 3}) == []
    assert "batch" in list_kinds(probe, {"batch_size": 3, "first_output": True})


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf, -0.5, 0.3])
def test_one_wrong_score_is_a_fault(score, get_probe, correct_items):
    items = [*correct_items[:-1], correct_items[-1] | {"score": score}]
    faults = judge_items(get_probe("yolov8", class_count=80), items).faults
    assert [fault.kind for fault in faults] == ["score"]


def test_only_the_exif_images_may_be_left_out(get_probe, correct_items):
    probe = get_probe("yolov8", class_count=80)
    verdict = judge_items(probe, [i for i in correct_items if i["file_name"].endswith(".png")])
    assert not verdict.faults
    assert any("EXIF" in note for note in verdict.notes)
    (fault,) = judge_items(probe, [i for i in correct_items if i["file_name"] != "odd.png"]).faults
    assert (fault.kind, fault.picture) == ("missing", "odd.png")


def test_a_rejected_input_is_a_fault_only_if_the_size_is_fixed(get_probe):
    error = "index: 2 Got: 416 Expected: 320 index: 3 Got: 320 Expected: 416"
    probe = get_probe("yolov8", NON_SQUARE)
    items = [{"file_name": image.name, "error": error} for image in probe.manifest.images]
    assert [fault.kind for fault in judge_items(probe, items).faults] == ["sides_swapped"]
    manifest = dataclasses.replace(probe.manifest, has_dynamic_size=True)
    with pytest.raises(ProbeError, match="416x320"):
        judge_items(probe._replace(manifest=manifest), items)


def test_a_detection_in_the_empty_image_is_a_fault(get_probe, correct_items):
    items = [*correct_items, correct_items[0] | {"file_name": "empty.png"}]
    (fault,) = judge_items(get_probe("yolov8", class_count=80), items).faults
    assert (fault.kind, fault.picture) == ("stray", "empty.png")


@pytest.mark.parametrize(
    ("name", "statuses"),
    [
        ("no NMS", {"correct", "should not be reported"}),
        ("NMS at 0.1", {"correct", "expected, and missing"}),
        ("classes from 1", {"wrong class or score"}),
        ("padding kept", {"misplaced", "expected, and missing"}),
    ],
)
def test_the_plot_marks_what_is_wrong(name, statuses, get_probe):
    probe = get_probe("yolov8")
    verdict = judge_items(probe, detect_objects(probe, FAULTS[name].options))
    marks = list_marks(probe.manifest, probe.manifest.images[1], verdict)
    assert {mark.status for mark in marks} == statuses


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("correct", []),
        ("swapped_channels_and_padding", ["channels", "padding_kept"]),
        ("not_divided", ["input_too_large"]),
    ],
)
def test_a_probe_of_format_1_is_judged(name, kinds):
    """The manifest, and the model that gave these detections, are those of release 0.2.0."""
    assert json.loads((FORMAT_1 / "probe.json").read_text())["format"] == 1
    manifest = ProbeManifest.load(FORMAT_1)
    verdict = judge_detections(manifest, read_detections(FORMAT_1 / f"{name}.csv", manifest))
    assert sorted(fault.kind for fault in verdict.faults) == kinds
