"""The table of export formats."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from yoloref.validation import Array
from yolotf.errors import InputError
from yolotf.exporting import converters
from yolotf.exporting.graph import ExportGraph
from yolotf.exporting.quantization import quantize_litert, quantize_onnx
from yolotf.runtime.backend import keras


class Writer(NamedTuple):
    """The functions that produce one export format."""

    format: str
    write: Callable[[ExportGraph, Path], None]
    embed_metadata: Callable[[Path, str], None]
    quantize: Callable[[ExportGraph, Path, Sequence[Array]], None] | None = None
    required_modules: tuple[str, ...] = ()  # In addition to TensorFlow.


_WRITERS = {
    writer.format: writer
    for writer in (
        Writer("savedmodel", converters.write_savedmodel, converters.embed_in_savedmodel),
        Writer(
            "litert",
            converters.write_litert,
            converters.embed_in_litert,
            quantize_litert,
            ("ai_edge_litert",),
        ),
        Writer(
            "onnx",
            converters.write_onnx,
            converters.embed_in_onnx,
            quantize_onnx,
            ("tf2onnx", "onnxruntime"),
        ),
    )
}


def get_writer(format: str, quantized: bool) -> Writer:
    """Return the writer of `format`, after checking that it can run, in int8 if `quantized`."""
    writer = _WRITERS.get({"tflite": "litert"}.get(format.casefold(), format.casefold()))
    if writer is None:
        raise InputError(f"format must be one of {', '.join(_WRITERS)}, got {format!r}")
    if quantized and not writer.quantize:
        raise InputError(f"{writer.format} has no int8 form; choose onnx or litert")
    if keras.backend.backend() != "tensorflow":
        raise InputError("export needs TensorFlow: set KERAS_BACKEND=tensorflow")
    if missing := [name for name in writer.required_modules if not find_spec(name)]:
        raise ModuleNotFoundError(f"{writer.format} needs yoloref's export extra", name=missing[0])
    return writer
