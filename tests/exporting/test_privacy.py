"""Exporting starts no telemetry, and an export does not identify the training data."""

import os
import shutil
import subprocess
import sys

import matplotlib
import pytest
from support import ROOT, TINY_MODEL

import yolotf
from yolotf.models import storage

OFFLINE = ["unshare", "--net", "--map-root-user"]
SCRIPT = """
import sys, numpy, yolotf
yolotf.export_model(sys.argv[1], "onnx", "m.onnx")
detector = yolotf.load("m.onnx")
detector.detect(numpy.zeros((64, 64, 3), "uint8"))
print(detector.engine.description)
"""


def test_onnx_runtime_and_openvino_start_no_telemetry(tmp_path):
    """With telemetry on, each writes a device identifier under the home directory."""
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"], check=False).returncode:
        pytest.skip("needs a network namespace, so that a failure sends nothing")
    (home := tmp_path / "home").mkdir()
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
    environment |= {"KERAS_HOME": str(tmp_path), "MPLCONFIGDIR": matplotlib.get_cachedir()}
    command = [*OFFLINE, sys.executable, "-c", SCRIPT, TINY_MODEL]
    process = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "CPU, OpenVINO\n", process.stderr
    assert [path.name for path in home.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("format", ["onnx", "litert", "savedmodel"])
def test_an_export_has_no_hash_of_the_training_data(format, tmp_path):
    metadata = storage.find_model(TINY_MODEL).metadata._replace(
        trained_on=["image-hash"], data_digest="path-hash", intensity_range=(900, 4000), epoch=5
    )
    storage.save_model(tmp_path / "m.keras", storage.load_network(TINY_MODEL), metadata)
    export = yolotf.export_model(tmp_path / "m.keras", format, tmp_path / "out/model")
    content = b"".join(p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file())
    assert content.count(b"ellipse") == 2  # The metadata is readable, inside and beside.
    assert b"-hash" not in content
    detector = yolotf.load(export.model)
    assert detector.metadata == metadata._replace(trained_on=(), data_digest="")
    assert detector.origin == f"{export.model}, epoch 5"
