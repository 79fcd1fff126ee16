"""Downloading the published Darknet models."""

import functools
import http.server
import shutil
import threading

import pytest
from support import require_backend

import yolotf
from yolotf.data.shapes import generate_shapes
from yolotf.errors import InputError
from yolotf.models import published


@pytest.fixture
def server_url(tmp_path):
    """The URL of a local HTTP server that serves `tmp_path`."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_model_is_downloaded_once_and_verified(server_url, test_data, tmp_path, monkeypatch):
    require_backend()
    monkeypatch.setenv("YOLOTF_CACHE", str(tmp_path / "cache"))

    def serve_locally(download):
        name = download.url.rpartition("/")[2]
        shutil.copyfile(test_data / "darknet" / name, tmp_path / name)
        return download._replace(url=f"{server_url}/{name}")  # The hash stays the publisher's.

    downloads = [serve_locally(download) for download in published.PUBLISHED["yolo-fastest"]]
    monkeypatch.setitem(published.PUBLISHED, "yolo-fastest", downloads)
    monkeypatch.setattr(published, "CLASS_NAMES", serve_locally(published.CLASS_NAMES))
    weights = tmp_path / "yolo-fastest-1.1.weights"
    content = weights.read_bytes()
    weights.write_bytes(content[:-1] + b"x")
    with pytest.raises(InputError, match="does not have the published hash"):
        yolotf.load("yolo-fastest")
    weights.write_bytes(content)
    assert "dog" in yolotf.load("YOLO-Fastest").detect(test_data / "darknet/photos/dog.jpg").names
    weights.unlink()  # From here on, only the cache has it.
    settings = {"epochs": 1, "image_size": 64, "freeze": 1, "out": tmp_path / "run"}
    run = yolotf.fit(generate_shapes(4, 2, 0), model="yolo-fastest", **settings)
    assert len(yolotf.load(run).classes) == 3
