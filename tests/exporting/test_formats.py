"""Each export format gives the source model's detections, with only its own runtime installed."""

import json
import re

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from support import ROOT, TINY_MODEL, run_python

import yolotf
from yolotf import export
from yolotf.errors import InputError

# The file name that the docs use, and the module of the runtime.
FORMATS = {
    "onnx": ("model.onnx", "onnxruntime"),
    "litert": ("model.tflite", "ai_edge_litert"),
    "savedmodel": ("model", "tensorflow"),
}


def get_documented_script(runtime):
    """Return the docs' code that loads an export in `runtime`, followed by their detection code."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    (loading,) = [block for block in blocks if re.search(f"(import|from) {runtime}", block)]
    return f"{loading}\n{blocks[-1]}"


def run_without_modules(modules, script, directory):
    prefix = f"import sys; sys.modules.update(dict.fromkeys({list(modules)}))\n"
    process = run_python("-c", prefix + script, cwd=directory)
    assert process.returncode == 0, process.stderr
    return process.stdout


def export_by_command(format, directory, *flags):
    path = directory / FORMATS[format][0]
    export.main([*flags, f"--format={format}", f"--out={path}"])
    return path


def assert_documented_script_agrees(format, directory, image, detector):
    image.thumbnail((detector.image_size,) * 2)
    image.save(directory / "photo.png")
    runtime = FORMATS[format][1]
    blocked = {"yolotf", "yoloref", "tf2onnx", *(module for _, module in FORMATS.values())}
    blocked |= set() if format == "savedmodel" else {"keras"}  # TensorFlow requires Keras.
    script = f"{get_documented_script(runtime)}\nprint(json.dumps(detections))"
    output = run_without_modules(blocked - {runtime}, script, directory)
    names, scores, boxes = zip(*json.loads(output.splitlines()[-1]), strict=True)
    expected = detector.detect(directory / "photo.png", merge=False, multi_label=True)
    assert list(names) == expected.names
    assert_allclose(scores, expected.scores, atol=1e-3)
    assert_allclose(boxes, expected.boxes, atol=0.1)


def assert_predict_agrees(path, pixels, detector):
    """`predict` needs only the export, on 8-bit, 16-bit and translucent images."""
    (directory := path.parent / "images").mkdir()
    cv2.imwrite(str(directory / "16-bit.png"), pixels[..., ::-1].astype(np.uint16) * 12 + 900)
    Image.fromarray(np.dstack([pixels, 230 + 0 * pixels[..., 0]])).save(directory / "alpha.png")
    Image.fromarray(pixels).save(directory / "plain.png")
    path.with_name(f"{path.name}.json").unlink()
    blocked = [] if path.is_dir() else ["tensorflow", "keras", "jax", "tf2onnx"]
    arguments = [str(directory), f"--model={path}", "--json=detections.json"]
    script = f"from yolotf import predict; predict.main({arguments})"
    assert f"model: {path}" in run_without_modules(blocked, script, path.parent)
    actual = json.loads((path.parent / "detections.json").read_text())
    expected = [
        r for file in sorted(directory.iterdir()) for r in detector.detect(file).to_records()
    ]
    assert [r["category"] for r in actual] == [r["category"] for r in expected] != []
    assert_allclose([r["bbox"] for r in actual], [r["bbox"] for r in expected], atol=0.05)


def read_test_image(trained):
    return Image.open(min((trained.data / "test").glob("*.png"))).crop((0, 0, 160, 120))


@pytest.mark.xdist_group("trained")
@pytest.mark.parametrize("format", FORMATS)
def test_a_trained_run(format, trained, tmp_path, capsys):
    path = export_by_command(format, tmp_path, f"--model={trained.run}")
    assert f"model: {trained.run / 'best.keras'}" in capsys.readouterr().out
    detector = yolotf.load(trained.run, "cpu")
    assert_documented_script_agrees(format, tmp_path, read_test_image(trained), detector)
    assert_predict_agrees(path, np.asarray(read_test_image(trained)), detector)


@pytest.mark.xdist_group("trained")
def test_a_trained_run_at_a_fixed_shape(trained, tmp_path):
    path = export_by_command("litert", tmp_path, f"--model={trained.run}", "--shape", "128", "160")
    detector = yolotf.load(trained.run, "cpu")
    assert_predict_agrees(path, np.asarray(read_test_image(trained)), detector)


@pytest.mark.soak
@pytest.mark.parametrize("format", FORMATS)
def test_a_darknet_model(format, test_data, tmp_path):
    stem = test_data / "darknet/yolo-fastest-1.1"
    files = {"weights": f"{stem}.weights", "names": stem.parent / "coco.names"}
    flags = [f"--{name}={path}" for name, path in files.items()]
    export_by_command(format, tmp_path, f"--model={stem}.cfg", *flags)
    detector = yolotf.load(f"{stem}.cfg", "cpu", **files)
    image = Image.open(stem.parent / "photos/dog.jpg")
    assert_documented_script_agrees(format, tmp_path, image, detector)


def test_the_documented_script_pads_to_a_fixed_shape(export_tiny, tmp_path):
    exported = export_tiny("onnx", shape=(32, 64))
    (tmp_path / "model.onnx").symlink_to(exported.model)
    (tmp_path / "model.onnx.json").symlink_to(exported.metadata)
    Image.new("RGB", (90, 120), "red").save(tmp_path / "photo.png")
    script = get_documented_script("onnxruntime")
    script += "print(*size, *canvas.size, *session.get_inputs()[0].shape)"
    assert run_without_modules([], script, tmp_path) == "24 32 64 32 1 32 64 3\n"


def test_an_existing_path_is_not_overwritten(export_tiny):
    with pytest.raises(InputError, match="already exists"):
        yolotf.export_model(TINY_MODEL, "onnx", export_tiny("onnx").model)


@pytest.mark.parametrize("flag", ["--score=0.4", "--iou=0.3"])
def test_a_threshold_without_nms_is_rejected(flag, tmp_path):
    with pytest.raises(InputError, match="add --nms"):
        export_by_command("onnx", tmp_path, f"--model={TINY_MODEL}", flag)
