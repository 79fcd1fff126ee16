"""Converting an export's graph to each format in float32, and embedding metadata in the result."""

import contextlib
import errno
import io
import logging
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yolotf.errors import summarize_error
from yolotf.exporting.graph import ExportGraph
from yolotf.inference.runtimes import import_onnxruntime
from yolotf.models.storage import METADATA_NAME
from yolotf.runtime.backend import capture_native_stderr

_ONNX_OPSET = 17


def write_savedmodel(graph: ExportGraph, path: Path) -> None:
    """Write `graph` as a SavedModel in the directory `path`."""
    import tensorflow as tf

    module = tf.Module()
    module.tracked_variables = [variable.value for variable in graph.variables]
    module.detect = graph.function
    try:
        tf.saved_model.save(module, path, signatures=module.detect)
    except tf.errors.OpError as error:  # The message of a file error ends with "NAME; CAUSE".
        cause = error.message.rpartition("; ")[2].partition("[Op:")[0]
        raise OSError(errno.EIO, summarize_error(cause)) from error


def embed_in_savedmodel(path: Path, metadata_json: str) -> None:
    """Add `metadata_json` to the SavedModel at `path`, as an extra asset."""
    (path / "assets.extra").mkdir()
    (path / "assets.extra" / METADATA_NAME).write_text(metadata_json)


@contextlib.contextmanager
def open_litert_converter(graph: ExportGraph) -> Iterator[Any]:
    """Yield a `TFLiteConverter` for `graph`, which is valid inside the context."""
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as directory, capture_native_stderr():
        write_savedmodel(graph, Path(directory))
        yield tf.lite.TFLiteConverter.from_saved_model(directory)


def write_litert(graph: ExportGraph, path: Path) -> None:
    """Write `graph` as a LiteRT file at `path`."""
    with open_litert_converter(graph) as converter:
        path.write_bytes(converter.convert())


def embed_in_litert(path: Path, metadata_json: str) -> None:
    """Append a zip archive with `metadata_json` to `path`, as LiteRT's own metadata tools do."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(METADATA_NAME, metadata_json)


def write_onnx(graph: ExportGraph, path: Path) -> None:
    """Write `graph` as an ONNX file at `path`."""
    import_onnxruntime()  # tf2onnx would import it with telemetry on.
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    signature = graph.function.input_signature
    with capture_native_stderr(), contextlib.redirect_stdout(io.StringIO()):
        model, _ = tf2onnx.convert.from_function(graph.function, signature, opset=_ONNX_OPSET)
    path.write_bytes(model.SerializeToString())


def embed_in_onnx(path: Path, metadata_json: str) -> None:
    """Add `metadata_json` to the metadata properties of the ONNX file at `path`."""
    import onnx

    model = onnx.load_from_string(path.read_bytes())
    model.metadata_props.add(key=METADATA_NAME, value=metadata_json)
    path.write_bytes(model.SerializeToString())
