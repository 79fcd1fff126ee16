"""Writing a probe: its model, its images and its manifest."""

from pathlib import Path

from yolocheck.probe.candidates import build_candidates
from yolocheck.probe.images import plan_images, save_image
from yolocheck.probe.layouts import (
    DEFAULT_ANCHORS,
    LAYOUTS,
    ModelSpec,
    build_slot_table,
    get_default_outputs,
)
from yolocheck.probe.manifest import ProbeError, ProbeManifest
from yolocheck.probe.model import build_graph

_MAX_CLASS_COUNT = 2000
_MAX_BATCH_SIZE = 64


def build_model_spec(
    layout: str,
    input_size: tuple[int, int] = (640, 640),
    class_count: int = 80,
    model_format: str = "onnx",
    dtype: str = "float32",
) -> ModelSpec:
    """Return the interface of the usual export with these settings.

    Args:
        layout: A key of `LAYOUTS`.
        input_size: Width and height in pixels.
        class_count: The number of classes.
        model_format: `onnx` or `litert`. LiteRT has the channels last, and normalised boxes.
        dtype: The type of the input and the outputs.
    """
    _validate_input_size(input_size)
    box_coding = LAYOUTS[layout].box_coding
    is_litert = model_format == "litert"
    dtypes = ["float32"] if is_litert else ["float32", "float16"]
    if is_litert and box_coding not in ("yolox", "corners"):
        dtypes += ["int8", "uint8"]
    if dtype not in dtypes:
        raise ProbeError(
            f"--dtype must be {' or '.join(dtypes)} for {layout} in {model_format}, got {dtype}"
        )
    slot_count = len(build_slot_table(input_size, LAYOUTS[layout].anchor_count))
    return ModelSpec(
        layout,
        input_size,
        class_count,
        get_default_outputs(layout, dtype),
        300 if box_coding == "corners" else slot_count,
        input_dtype=dtype,
        is_channels_last=is_litert or layout == "yolov8-hailo",
        has_normalized_boxes=is_litert and box_coding in ("center", "corners"),
    )


def _validate_input_size(input_size: tuple[int, int]) -> None:
    if any(side % 32 or not 128 <= side <= 2048 for side in input_size):
        raise ProbeError(
            "the input's sides (--size) must be multiples of 32 from 128 to 2048, "
            f"got {input_size[0]}x{input_size[1]}"
        )


def _compute_box_resolution(spec: ModelSpec) -> float:
    """Return the rounding error of a centre plus that of half a size, in input pixels."""
    step_count = {"float16": 1024, "int8": 255, "uint8": 255}.get(spec.outputs[0].dtype)
    return 0.75 * max(spec.input_size) / step_count if step_count else 0.0


def make_probe(spec: ModelSpec, directory: Path, model_format: str = "onnx") -> Path:
    """Write a probe with the interface `spec` into the new `directory`; return the model's path."""
    _validate_input_size(spec.input_size)
    if not 1 <= spec.class_count <= _MAX_CLASS_COUNT:
        raise ProbeError(f"--classes must be from 1 to {_MAX_CLASS_COUNT}, got {spec.class_count}")
    if isinstance(spec.batch_size, int) and not 1 <= spec.batch_size <= _MAX_BATCH_SIZE:
        raise ProbeError(f"--batch must be from 1 to {_MAX_BATCH_SIZE}, got {spec.batch_size}")
    if len(spec.anchors) != len(DEFAULT_ANCHORS) or not all(0 < n < 4096 for n in spec.anchors):
        raise ProbeError(f"--anchors must be 18 sizes in input pixels, got {list(spec.anchors)}")
    if directory.exists() and any(directory.iterdir()):
        raise ProbeError(f"{directory} is not empty; --out must be a new or empty directory")
    candidates = build_candidates(spec.layout, spec.input_size, spec.class_count, spec.slot_count)
    if spec.slot_count < len(candidates):
        raise ProbeError(f"the output needs {len(candidates)} rows at least, got {spec.slot_count}")
    manifest = ProbeManifest(
        spec.layout,
        spec.input_size,
        spec.class_count,
        plan_images(spec, candidates),
        candidates,
        spec.class_names,
        spec.has_normalized_boxes,
        _compute_box_resolution(spec),
        spec.has_dynamic_size,
    )
    if model_format == "litert":
        from yolocheck.probe.litert_writer import serialize_litert as serialize
    else:
        from yolocheck.probe.onnx_writer import serialize_onnx as serialize
    content = serialize(spec, *build_graph(spec, candidates))
    model_path = directory / ("model.tflite" if model_format == "litert" else "model.onnx")
    (directory / "images").mkdir(parents=True)
    for image in manifest.images:
        save_image(image, directory / "images")
    model_path.write_bytes(content)
    manifest.save(directory)
    return model_path
