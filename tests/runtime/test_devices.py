"""Device selection, and the warning about a GPU that cannot be used."""

import os

import numpy as np
import pytest
from support import ROOT, TINY_MODEL, require_backend, run_python

import yolotf
from yolotf.errors import InputError


@pytest.fixture
def devices(monkeypatch, tmp_path):
    """The module, on a machine whose driver has a GPU that the framework does not see."""
    require_backend()
    from yolotf.runtime import devices

    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Some GPU\n")
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices.get_engine(), "list_gpus", list)
    return devices


def test_an_unusable_gpu_gives_a_warning(devices, capsys):
    assert not devices.choose_device().is_gpu
    assert (
        "WARNING: running on the CPU: this machine has a GPU (Some GPU)" in capsys.readouterr().err
    )
    with pytest.raises(InputError, match=r"cannot use the device gpu: .* pip install"):
        devices.choose_device("gpu")


def test_an_excluded_gpu_gives_no_warning(devices, capsys, monkeypatch):
    assert not devices.choose_device("cpu").is_gpu
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not devices.choose_device().is_gpu
    assert capsys.readouterr().err == ""


def test_a_usable_gpu_is_chosen(devices, monkeypatch):
    monkeypatch.setattr(devices.get_engine(), "list_gpus", lambda: ["First", "Second"])
    monkeypatch.setattr(devices, "_test_convolution", lambda device: None)
    assert devices.choose_device().name == "gpu:0"
    assert "GPU 1 (Second)" in devices.choose_device("gpu:1").description
    with pytest.raises(InputError, match="sees 2 GPUs"):
        devices.choose_device("gpu:2")


@pytest.mark.parametrize("reason", ["the driver has a GPU", "it is required"])
def test_the_acceptance_test_cannot_pass_by_skipping(reason, devices, monkeypatch):
    if reason == "it is required":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("YOLO_REQUIRE_GPU", "1")
    process = run_python(
        "-m", "pytest", "-q", "-m", "gpu", "tests/training/test_acceptance.py", cwd=ROOT
    )
    if " passed" not in process.stdout:  # Unless this host really has a GPU.
        assert process.returncode == 1, process.stdout
        assert "cannot use the device gpu" in process.stdout


def test_onednn_is_never_forced_on_a_single_image(monkeypatch):
    """That convolution would take seconds."""
    if require_backend() != "tensorflow":
        pytest.skip("needs TensorFlow")
    from yolotf.runtime.step import get_engine

    variables = {name: value for name, value in os.environ.items() if "ONEDNN" not in name}
    code = "from yolotf.runtime import backend, environment as e; assert not e.is_onednn_forced()"
    assert run_python("-c", code, env=variables).returncode == 0

    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    network = yolotf.load(TINY_MODEL, "cpu").network
    count_images = get_engine().forward(
        network, lambda raw: [yolotf.runtime.backend.ops.shape(raw[0])[0] + [0, 0]]
    )
    assert count_images(np.zeros((1, 32, 32, 3), np.uint8))[0].tolist() == [2]
