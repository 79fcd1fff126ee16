"""Fixtures of `properties/` and `tests/`: both implementations, a trained run, and public data."""

import gc
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from support import build_numpy_facade, require_backend, run_python

import yoloref
from yolocheck.search import seed_alone_decides

gc.set_threshold(100_000)  # With TensorFlow loaded, each collection is slow.
pytest_plugins = ["pytester"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def make_examples_independent_of_test_order():
    with seed_alone_decides():
        yield


@pytest.fixture(scope="session", autouse=True)
def use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLOTF_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["yoloref", "yolotf"])
def impl(request):
    """Each implementation in turn, behind an interface of NumPy arrays."""
    return yoloref if request.param == "yoloref" else build_numpy_facade()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The finished train process, its run directory, and its data: generated shapes as VOC."""
    require_backend()
    import label_writers

    root = tmp_path_factory.mktemp("trained")
    label_writers.write_shapes_as_voc(root / "shapes")
    flags = "--image-size", 160, "--epochs", 12, "--device", "cpu"
    process = run_python("-m", "yolotf.train", "--data", root / "shapes", *flags, cwd=root)
    assert process.returncode == 0, process.stderr
    return SimpleNamespace(process=process, run=root / "runs/train", data=root / "shapes")


@pytest.fixture(scope="session")
def test_data():
    """The directory of public data sets that `YOLO_TEST_DATA` names."""
    directory = os.environ.get("YOLO_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set YOLO_TEST_DATA to the directory of public data sets")
    return Path(directory)
