"""Train, predict and evaluate, as a user runs them."""

import csv
import json
import shutil
import zipfile

import numpy as np
import pytest
from label_writers import build_voc_xml, write_text
from numpy.testing import assert_allclose
from PIL import Image
from support import run_python

import yoloref
import yolotf
from yolotf import evaluate, predict
from yolotf.data import load_dataset
from yolotf.errors import InputError
from yolotf.models import storage

# One worker trains the shared run.
pytestmark = pytest.mark.xdist_group("trained")


@pytest.fixture(scope="module")
def detector(trained):
    return yolotf.load(trained.run, "cpu")


def test_train_reports_and_saves(trained):
    output = trained.process.stdout
    assert "device: CPU" in output
    assert output.splitlines()[-1].endswith("detections.png")
    assert trained.process.stderr == ""
    files = {"best.keras", "last.keras", "history.csv", "detections.png"}
    files |= {"settings.yaml", "checkpoint.npz", "curves.png"}
    assert {path.name for path in trained.run.glob("[!.]*")} == files
    rows = list(csv.DictReader((trained.run / "history.csv").read_text().splitlines()))
    assert float(rows[-1]["epoch"]) == 12
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"]) / 2


def test_evaluate_scores_the_best_model(trained, tmp_path):
    def evaluate_model(*flags):
        arguments = "--model", trained.run, "--data", trained.data, "--json", tmp_path / "ap.json"
        evaluate.main([*map(str, arguments), *flags])
        return json.loads((tmp_path / "ap.json").read_text())

    test = evaluate_model()
    assert (test["split"], test["images"]) == ("test", 24)
    assert test["AP50"] > 0.85
    rows = csv.DictReader((trained.run / "history.csv").read_text().splitlines())
    best = max(float(row["AP"]) for row in rows)
    assert evaluate_model("--split", "val")["AP"] == pytest.approx(best, abs=1e-3)


def test_predict_gives_source_pixels_and_survives_a_bad_file(trained, tmp_path, capsys):
    example = load_dataset(trained.data).splits["test"][0]
    (tmp_path / "in/deep").mkdir(parents=True)
    Image.open(example.image).resize((480, 384)).save(tmp_path / "in/a.png")
    shutil.copy(example.image, tmp_path / "in/deep/a.png")
    write_text(tmp_path / "in/broken.jpg", "not an image")
    original = (tmp_path / "in/a.png").read_bytes()
    flags = "--model", trained.run, "--json", tmp_path / "found.json", "--out", tmp_path / "in"
    assert predict.main([*map(str, flags), str(tmp_path / "in")]) == 2
    assert "broken.jpg: unreadable image" in capsys.readouterr().err
    assert (tmp_path / "in/a.png").read_bytes() == original
    assert Image.open(tmp_path / "in/a-2.png").size == (480, 384)

    detections = json.loads((tmp_path / "found.json").read_text())
    assert set(detections[0]) == {
        "file_name",
        "image_id",
        "category_id",
        "category",
        "bbox",
        "score",
    }
    for name, scale in ("a.png", 3), ("deep/a.png", 1):
        boxes = yoloref.convert(
            [r["bbox"] for r in detections if r["file_name"] == name], "xywh", "xyxy"
        )
        assert yoloref.iou(example.boxes * scale, boxes).max(axis=1).min() > 0.6


def test_a_path_an_array_and_a_batch_give_the_same(trained, detector):
    paths = sorted((trained.data / "test").glob("*.png"))[:10]
    tall = np.asarray(Image.open(paths[0])).swapaxes(0, 1)
    for path, batched in zip(paths, list(detector.detect_many([tall, *paths]))[1:], strict=True):
        boxes, scores, names = detector.detect(path)
        for other in batched, detector.detect(np.asarray(Image.open(path))):
            assert other.names == names
            assert_allclose(other.boxes, boxes, atol=1e-2)
            assert_allclose(other.scores, scores, atol=1e-4)


def test_a_red_file_is_red_in_training_and_in_prediction(detector, tmp_path, monkeypatch):
    from yolotf.data.augmentation import Augmentation
    from yolotf.data.loader import Loader

    Image.new("RGB", (160, 160), "red").save(tmp_path / "a.png")
    write_text(tmp_path / "a.xml", build_voc_xml("a", [("red", 0, 0, 160, 160)], (160, 160)))
    loader = Loader(
        load_dataset(tmp_path).splits["train"], (160, 160), 1, Augmentation(color=0, mosaic=0)
    )
    inputs, forward = [loader.load_batch(0).images], detector.engine.forward
    spy = detector.engine._replace(forward=lambda images: inputs.append(images) or forward(images))
    monkeypatch.setattr(detector, "engine", spy)
    detector.detect(tmp_path / "a.png")
    assert [images[0, 80, 80].tolist() for images in inputs] == [[255, 0, 0]] * 2


def test_inference_mode_scores_as_training_mode_does(trained):
    from yolotf.data.augmentation import Augmentation
    from yolotf.data.loader import Loader
    from yolotf.training.recipe import LOSS

    network = yolotf.load(trained.run / "last.keras", "cpu").network
    examples = load_dataset(trained.data).splits["train"]
    images, *targets, _ = Loader(examples, (128, 160), 64, Augmentation()).load_batch(0)
    inference, training = (
        np.mean(
            yolotf.loss(network(images / 255, training=mode), *targets, network.spec, LOSS).total
        )
        for mode in (False, True)
    )
    assert inference == pytest.approx(training, rel=0.05)


def rewrite_archive(run, target, name, change):
    with zipfile.ZipFile(run / "best.keras") as old, zipfile.ZipFile(target, "w") as new:
        for item in old.namelist():
            data = old.read(item)
            new.writestr(item, json.dumps(change(json.loads(data))) if item == name else data)
    return target


def test_a_model_of_a_later_format_is_refused(trained, tmp_path):
    path = rewrite_archive(
        trained.run,
        tmp_path / "m.keras",
        "yolotf.json",
        lambda _: {"format": storage.MODEL_FORMAT_VERSION + 1},
    )
    with pytest.raises(InputError, match="needs a newer yolotf"):
        yolotf.load(path)


def test_loading_a_model_runs_none_of_its_code(trained, tmp_path):
    from yolotf.runtime.backend import keras

    marker = str(tmp_path / "ran")
    code = keras.layers.Lambda(lambda x, p=marker: (open(p, "w").close(), x)[1])  # noqa: PTH123

    def inject_code(config):
        layer = next(item for item in config["config"]["layers"] if item["class_name"] == "ReLU")
        injected = keras.saving.serialize_keras_object(code)
        injected["config"]["name"] = layer["name"]
        layer |= injected
        return config

    with pytest.raises(InputError, match="cannot be loaded"):
        yolotf.load(rewrite_archive(trained.run, tmp_path / "m.keras", "config.json", inject_code))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --data nowhere", "nowhere: no such file or directory"),
        ("train --image-size 100", "must be a multiple of 32"),
        ("train --epochs 1 --minutes 1", "not both"),
        ("train --epochs many", "invalid int value"),
        ("train --model yolov9", "must be one of default, large"),
        ("train --anchors 1,2", "for each of the model's 2 heads"),
        ("train --freeze 0.5", "freeze needs trained weights"),
        ("train --resume", "contains no run to resume"),
        ("evaluate --data .", "give either --model or --results"),
        ("export --model x.weights --format onnx --out y", "give its .cfg as --model"),
        ("train --out .", "is not an empty directory"),
        ("train --data .", "a.xml, image a.jpg: missing image"),
        ("predict --model . missing.jpg", "missing.jpg: no such image"),
        ("predict --model a.xml a.xml", "not a model that yolotf saved"),
        ("evaluate --model nowhere --data .", "nowhere: no such model"),
        ("audit --data a.md", "no such file"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, cause, tmp_path):
    write_text(tmp_path / "a.xml", build_voc_xml("a", [("cat", 1, 1, 9, 9)]))
    process = run_python("-m", *f"yolotf.{arguments}".split(), cwd=tmp_path)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1), process.stderr
    assert cause in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.xml"]


@pytest.mark.parametrize("module", ["yolotf", "yolocheck"])
def test_the_version_flag(module):
    assert run_python("-m", module, "--version").stdout.startswith(f"{module} 0.")


def test_the_main_command_dispatches_to_subcommands():
    assert "--save-labels" in run_python("-m", "yolotf", "predict", "--help").stdout
