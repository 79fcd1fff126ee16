"""Exports that several tests share."""

import functools

import pytest
from support import TINY_MODEL, require_backend

import yolotf


@pytest.fixture(autouse=True)
def require_export_extra():
    if require_backend() != "tensorflow":
        pytest.skip("export needs TensorFlow")
    pytest.importorskip("tf2onnx")


@pytest.fixture(scope="session")
def export_tiny(tmp_path_factory):
    """A cached `export_model(TINY_MODEL, ...)`. Tests must not modify its files."""

    @functools.cache
    def export(format, **options):
        return yolotf.export_model(
            TINY_MODEL, format, tmp_path_factory.mktemp(format) / "m", **options
        )

    return export
