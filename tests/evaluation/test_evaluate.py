"""The choice of images and labels in `evaluate`, and its messages."""

import json
import shutil

import label_writers
import numpy as np
import pytest
from label_writers import build_voc_xml, write_image, write_text
from support import ROOT, TINY_MODEL, require_backend, write_constant_model

import yoloref
import yolotf
from yolotf import evaluate
from yolotf.data import Dataset, Example, load_dataset
from yolotf.errors import InputError
from yolotf.evaluation import evaluate_results, evaluate_run

CASES = ROOT / "tests/fixtures/cases/results"


@pytest.mark.parametrize(
    "name", ["class_without_truth", "crowded", "ids_differ_by_split", "overhanging_truth"]
)
def test_results_files(name):
    metrics = evaluate_results(CASES / name / "results.json", CASES / name / "data")
    expected = json.loads((CASES / name / "expected.json").read_text())
    del expected["note"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_class_ids_that_count_from_1():
    arguments = CASES / "ids_from_one/results.json", CASES / "ids_from_one/data"
    with pytest.raises(InputError, match="seem to count from 1; pass --first-id 1"):
        evaluate_results(*arguments)
    assert evaluate_results(*arguments, first_id=1)["AP50"] == pytest.approx(2 / 3)
    assert evaluate_results(*arguments, first_id=0)["AP50"] == 0


def test_labels_read_beforehand_are_still_scored_as_given():
    case = CASES / "overhanging_truth"
    assert evaluate_results(case / "results.json", load_dataset(case / "data"))["AP"] == 1


def test_boxes_in_fractions_of_the_image(tmp_path):
    records = json.loads((CASES / "crowded/results.json").read_text())
    records = [record | {"bbox": [0.1, 0.2, 0.3, 0.4]} for record in records]
    with pytest.raises(InputError, match="fractions of the image"):
        evaluate_results(
            write_text(tmp_path / "r.json", json.dumps(records)), CASES / "crowded/data"
        )


def test_a_deeply_nested_results_file(tmp_path):
    path = write_text(tmp_path / "r.json", '[{"x": ' + "[" * 10**5 + "]" * 10**5 + "}]")
    with pytest.raises(InputError, match="not a COCO results file"):
        evaluate_results(path, CASES / "crowded/data")


def test_the_detection_limit_rises_for_an_image_with_many_objects(tmp_path, capsys):
    model = write_constant_model(tmp_path, [(4, 4, 0.9)], "width=96\nheight=96", stride=4)
    write_image(tmp_path / "data/a.jpg", (96, 96))
    cells = [("0", x, y, x + 4, y + 4) for x in range(0, 96, 4) for y in range(0, 96, 4)]
    write_text(tmp_path / "data/a.xml", build_voc_xml("a", cells, (96, 96)))
    flags = "--model", model["run"], "--weights", model["weights"], "--data", tmp_path / "data"
    evaluate.main([*map(str, flags), "--json", str(tmp_path / "a.json")])
    metrics = json.loads((tmp_path / "a.json").read_text())
    assert (metrics["AP"], metrics["AR100"]) == pytest.approx((1, 100 / 576))
    assert f"up to {metrics['max_detections']} detections" in capsys.readouterr().out


def test_the_confusion_matrix_counts_what_predict_reports(tmp_path):
    model = write_constant_model(tmp_path, [(20, 20, 0.6, 0.9)])
    data = Dataset(
        ["0", "1"], {"test": [Example(np.zeros((32, 32, 3), "u1"), [(6, 6, 26, 26)], [0])]}
    )
    results_path = tmp_path / "found.json"
    metrics = evaluate_run(model.pop("run"), data, detections=results_path, **model)
    assert metrics["AP"] == pytest.approx(1)  # COCO's protocol ranks every class of every box.
    for result in metrics, evaluate_results(results_path, data):
        assert result["confusion"]["counts"] == [[0, 1, 0], [0, 0, 0], [0, 0, 0]]
        assert result["best_F1"]["F1"] == 0


def train_model(data, out):
    require_backend()
    return yolotf.fit(data, out=out, model=TINY_MODEL, epochs=1, freeze=0, device="cpu")


def test_copies_of_test_images_are_not_trained_on(tmp_path, capsys):
    label_writers.write_shapes_as_voc(data := tmp_path / "data", (8, 2, 2))
    for suffix in "png", "xml":
        shutil.copy(data / f"test/0.{suffix}", data / f"train/copy.{suffix}")
    run = train_model(data, tmp_path / "run")
    output = capsys.readouterr().out
    assert "train 8 images" in output
    assert "1 training images are also in test" in output
    assert evaluate_run(run, data, device="cpu")["images"] == 2

    # A model that does not list its training images may have seen the copy.
    evaluate_run(TINY_MODEL, data, device="cpu")
    assert "1 of 2 test images have a near-duplicate in train" in capsys.readouterr().out

    for suffix in "png", "xml":
        shutil.copy(data / f"train/3.{suffix}", data / f"test/late.{suffix}")
    assert evaluate_run(run, data, device="cpu")["images"] == 2
    assert "1 images that the model was trained on are left out" in capsys.readouterr().out


def test_the_held_out_images_are_found_after_the_data_moves(tmp_path, capsys):
    label_writers.write_shapes_as_voc(tmp_path / "old", (20, 0, 0))
    data = (tmp_path / "old/train").rename(tmp_path / "old/pictures")
    run = train_model(data, tmp_path / "run")
    metrics = evaluate_run(run, moved := data.rename(tmp_path / "moved"), device="cpu")
    assert (metrics["images"], metrics["AP"]) == (3, pytest.approx(run.best["AP"]))
    capsys.readouterr()
    assert evaluate_run(run, moved, "train", "cpu")["images"] == 20
    assert "was trained on 17 of these images" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["xyxy", "cxcywh", "xywh"])
def test_boxes_in_another_layout_are_refused(layout, tmp_path):
    case = CASES / "results_box_layout"
    records = json.loads((case / "results.json").read_text())
    for record in records:
        record["bbox"] = yoloref.convert([record["bbox"]], "xyxy", layout)[0].tolist()
    path = write_text(tmp_path / "results.json", json.dumps(records))
    if layout == "xywh":
        assert evaluate_results(path, case / "data")["AP50"] == pytest.approx(1)
        return
    with pytest.raises(InputError, match="x1, y1, x2, y2" if layout == "xyxy" else "centre x"):
        evaluate_results(path, case / "data")


def test_several_data_sets_are_merged_and_the_model_is_named(tmp_path, capsys):
    model = write_constant_model(tmp_path, [(20, 20, 0.9)])
    for name in "a", "b":
        write_image(tmp_path / name / f"{name}.jpg", (32, 32))
        write_text(
            tmp_path / name / f"{name}.xml", build_voc_xml(name, [("0", 6, 6, 26, 26)], (32, 32))
        )
    flags = [f"--model={model['run']}", f"--weights={model['weights']}", "--format=voc"]
    evaluate.main([*flags, f"--data={tmp_path / 'a'}", f"--data={tmp_path / 'b'}"])
    output = capsys.readouterr().out
    assert "2 images, 2 boxes" in output
    assert f"model: {tmp_path}" in output
