"""Reading the interface of a user's ONNX model, so that a probe can replace it."""

import ast
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from yolocheck.probe.layouts import (
    BIN_COUNT,
    LAYOUTS,
    STRIDES,
    ModelSpec,
    OutputSpec,
    build_slot_table,
)
from yolocheck.probe.manifest import ProbeError

# Operators that only move values, and which of their inputs hold those.
_MOVING_OPERATORS = {"Concat": slice(None)} | dict.fromkeys(
    (
        "Cast",
        "Flatten",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    ),
    slice(1),
)


def _get_shape(value: Any) -> list[int | str]:
    dimensions = value.type.tensor_type.shape.dim
    return [d.dim_value if d.dim_value > 0 else d.dim_param or "batch" for d in dimensions]


def _get_dtype(value: Any, allowed: tuple[str, ...]) -> str:
    dtype = str(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
    if dtype not in allowed:
        raise ValueError(f"{value.name} has the type {dtype}; expected {' or '.join(allowed)}")
    return dtype


def _find_producers(graph: Any, name: str) -> set[str]:
    """Return the last operators that compute, and do not only move, the values of `name`."""
    nodes = {output: node for node in graph.node for output in node.output}
    operators = set()
    pending = [name]
    while pending:
        if node := nodes.pop(pending.pop(), None):
            if node.op_type in _MOVING_OPERATORS:
                pending += node.input[_MOVING_OPERATORS[node.op_type]]
            else:
                operators.add(node.op_type)
    return operators


def _parse_metadata(metadata: dict[str, str], key: str) -> Any:
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def _infer_table(
    graph: Any, input_size: tuple[int, int], class_count: int | None, layout: str | None
) -> tuple[str, int, int, str]:
    """Return the layout, the class count, the slot count and the axes of a single output."""
    shape = _get_shape(graph.output[0])[1:]
    cell_counts = [len(build_slot_table(input_size, 1, s)) for s in (STRIDES, (*STRIDES, 64))]
    cell_counts += [len(build_slot_table(input_size, 1, s)) for s in (STRIDES[1:], (4, *STRIDES))]
    producers = _find_producers(graph, graph.output[0].name)
    operators = {node.op_type for node in graph.node}
    is_top_k = shape[1] == 6 and "TopK" in operators
    if layout == "yolo26" or (not layout and is_top_k):
        if not class_count:
            raise ValueError("its metadata has no class names; give --classes")
        return "yolo26", class_count, shape[0] if isinstance(shape[0], int) else 300, "sc"
    if class_count and all(isinstance(length, str) for length in shape) and shape[1] == "anchors":
        shape[0] = 4 + class_count  # Ultralytics' dynamic export leaves the channels symbolic too.
    slot_counts = [count * anchor_count for count in cell_counts for anchor_count in (1, 3)]
    is_slot_axis = [isinstance(length, str) or length in slot_counts for length in shape]
    if all(isinstance(length, str) for length in shape) or not any(is_slot_axis):
        raise ValueError(f"its output {shape} has no axis with one slot for each cell or anchor")
    axes = "cs" if is_slot_axis[1] and isinstance(shape[0], int) else "sc"
    slot_count, channel_count = shape[axes.index("s")], int(shape[axes.index("c")])
    if not layout:
        has_anchors = isinstance(slot_count, int) and slot_count not in cell_counts
        if (class_count and channel_count - class_count == 4) or (axes == "cs" and not class_count):
            layout = "yolov8"
        elif producers == {"Sigmoid"}:
            layout = "yolov5-undecoded"
        elif producers == {"Conv", "Sigmoid"} and not has_anchors:
            layout = "yolox"
        elif has_anchors and "Conv" not in producers:
            layout = "yolov5"
        else:
            raise ValueError(f"its output {shape} fits several layouts; give --layout")
    if isinstance(slot_count, str) or LAYOUTS[layout].has_raw_heads:
        slot_count = cell_counts[0] * LAYOUTS[layout].anchor_count
    return layout, channel_count - 4 - LAYOUTS[layout].has_objectness, slot_count, axes


def _infer_heads(
    graph: Any, input_size: tuple[int, int], layout: str | None
) -> tuple[str, int, list[OutputSpec]]:
    """Return the layout, the class count and the outputs of a model with raw heads."""
    grids = {(input_size[1] // stride, input_size[0] // stride): stride for stride in STRIDES}
    outputs: list[OutputSpec] = []
    channel_counts: dict[str, int] = {}
    for value in graph.output:
        shape: list[Any] = _get_shape(value)[1:]
        options = [
            axes
            for axes in ("chw", "hwc", "ahwc")
            if len(axes) == len(shape) and tuple(shape[axes.index("h") :][:2]) in grids
        ]
        if not options:
            raise ValueError(f"its output {value.name} {shape} is no head of stride 8, 16 or 32")
        axes = options[0]
        stride = grids[tuple(shape[axes.index("h") :][:2])]
        channel_count = shape[axes.index("c")] * (shape[0] if "a" in axes else 1)
        contents = [output.content for output in outputs if output.stride == stride]
        content = "classes" if "classes" not in contents else "class_sum"
        if len(graph.output) == len(STRIDES):
            content = "all"
        elif channel_count == 4 * BIN_COUNT and "boxes" not in contents:
            content = "boxes"
        has_logits = content != "class_sum" and "Sigmoid" not in _find_producers(graph, value.name)
        dtype = _get_dtype(value, ("float32", "float16"))
        outputs.append(OutputSpec(value.name, axes, stride, content, has_logits, dtype))
        channel_counts[content] = channel_count
    if {"boxes", "classes"} <= channel_counts.keys():
        return layout or "yolov8-rknn", channel_counts["classes"], outputs
    if "all" not in channel_counts:
        raise ValueError(f"none of its outputs has the {4 * BIN_COUNT} channels of a box")
    channel_count = channel_counts["all"]
    if not layout:
        may_have_anchors = channel_count % 3 == 0
        if outputs[0].axes == "ahwc" or not outputs[0].has_logits or channel_count <= 4 * BIN_COUNT:
            layout = "yolov5-raw" if outputs[0].has_logits else "yolov5-rknn"
        elif not may_have_anchors or channel_count == 4 * BIN_COUNT + 80:
            layout = "yolov8-raw"
        elif channel_count == 3 * 85:
            layout = "yolov5-raw"
        else:
            raise ValueError(
                f"heads of {channel_count} channels fit several layouts; give --layout"
            )
    has_anchors = LAYOUTS[layout].box_coding == "anchor"
    return layout, channel_count // 3 - 5 if has_anchors else channel_count - 4 * BIN_COUNT, outputs


def read_model_spec(
    path: Path,
    layout: str | None = None,
    input_size: tuple[int, int] | None = None,
    class_count: int | None = None,
) -> ModelSpec:
    """Return the tensor names, shapes, types and metadata of the ONNX model in `path`.

    `layout`, `input_size` (width, height) and `class_count` settle what the model leaves open.
    The weights are not used, and the model is not run.
    """
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        return _infer_spec(model, layout, input_size, class_count)
    except DecodeError:
        raise ProbeError(f"{path} is not an ONNX model") from None
    except ValueError as error:
        raise ProbeError(f"cannot make a probe like {path}: {error}") from None


def _infer_spec(
    model: Any, layout: str | None, input_size: tuple[int, int] | None, class_count: int | None
) -> ModelSpec:
    graph = model.graph
    constants = {constant.name for constant in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    shape = _get_shape(inputs[0]) if len(inputs) == 1 else []
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        described = {value.name: _get_shape(value) for value in inputs}
        raise ValueError(f"expected one input of images with three channels, got {described}")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if metadata.get("task", "detect") != "detect":
        raise ValueError(f"its task is {metadata['task']}; the probe has boxes only")
    is_channels_last = shape[1] != 3
    height, width = shape[1:3] if is_channels_last else shape[2:]
    if isinstance(height, int) and isinstance(width, int):
        if input_size not in (None, (width, height)):
            raise ValueError(f"its input is fixed at {width}x{height}; leave --size out")
        input_size = (width, height)
    elif not input_size:
        sides = _parse_metadata(metadata, "imgsz")
        if not isinstance(sides, list) or [type(side) for side in sides] != [int, int]:
            raise ValueError("its input size is dynamic; give --size")
        input_size = (sides[1], sides[0])
    names = _parse_metadata(metadata, "names")
    names = list(names.values()) if isinstance(names, dict) else names
    class_names = list(map(str, names)) if isinstance(names, list) else []
    class_count = class_count or len(class_names)
    slot_count = len(build_slot_table(input_size, 3))
    if len(graph.output) == 1 and len(_get_shape(graph.output[0])) == 3:
        layout, inferred_count, slot_count, axes = _infer_table(
            graph, input_size, class_count, layout
        )
        dtype = _get_dtype(graph.output[0], ("float32", "float16"))
        outputs = [OutputSpec(graph.output[0].name, axes, dtype=dtype)]
    elif len(graph.output) in (3, 6, 9) and (not layout or LAYOUTS[layout].has_raw_heads):
        layout, inferred_count, outputs = _infer_heads(graph, input_size, layout)
    else:
        described = {value.name: _get_shape(value) for value in graph.output}
        raise ValueError(f"expected one table or the heads of three strides, got {described}")
    if class_count and class_count != inferred_count:
        raise ValueError(f"it has {class_count} classes, but {inferred_count} in layout {layout}")
    return ModelSpec(
        layout,
        input_size,
        inferred_count,
        tuple(outputs),
        slot_count,
        shape[0],
        inputs[0].name,
        _get_dtype(inputs[0], ("float32", "float16", "uint8")),
        is_channels_last,
        class_names=class_names,
        metadata=metadata,
        has_dynamic_size=isinstance(width, str) or isinstance(height, str),
    )
