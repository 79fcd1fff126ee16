"""The output layouts of YOLO exports, and the tensors that a probe model declares."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from yoloref.validation import Array

STRIDES = (8, 16, 32)
# YOLOv5's anchors, as width and height in input pixels; three for each stride.
DEFAULT_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)
BIN_COUNT = 16  # Of the distribution that codes one side of a box.


class Layout(NamedTuple):
    """How a model codes its boxes: `center`, `corners`, `yolox`, `anchor` or `distribution`."""

    box_coding: str
    has_objectness: bool = False
    anchor_count: int = 1

    @property
    def has_raw_heads(self) -> bool:
        """Whether a box can only be coded in a cell that is close to it."""
        return self.box_coding in ("anchor", "distribution")


LAYOUTS = {
    "yolov5": Layout("center", True, 3),
    "yolov6": Layout("center", True),
    "yolox": Layout("yolox", True),
    "yolov8": Layout("center"),
    "yolo26": Layout("corners"),
    "yolov5-undecoded": Layout("anchor", True, 3),
    "yolov5-raw": Layout("anchor", True, 3),
    "yolov5-rknn": Layout("anchor", True, 3),
    "yolov8-raw": Layout("distribution"),
    "yolov8-rknn": Layout("distribution"),
    "yolov8-hailo": Layout("distribution"),
}


class OutputSpec(NamedTuple):
    """One output tensor.

    Attributes:
        name: The tensor's name.
        axes: The axes after the batch: `s` slots, `c` channels, `h` and `w` a head's grid, and
            `a` anchors, where they have an axis of their own.
        stride: The head's stride, or 0 for the slots of all heads.
        content: `all`, `boxes`, `classes` or `class_sum`.
        has_logits: Whether the application applies the sigmoid.
        dtype: The NumPy name of the element type.
    """

    name: str
    axes: str
    stride: int = 0
    content: str = "all"
    has_logits: bool = False
    dtype: str = "float32"


@dataclass(frozen=True)
class ModelSpec:
    """Everything that an application can see of a model, apart from its weights.

    Attributes:
        layout: A key of `LAYOUTS`.
        input_size: Width and height in pixels.
        slot_count: The length of an output's `s` axis.
        batch_size: A number, or the name of a dynamic axis.
        has_normalized_boxes: Whether boxes are fractions of the input size.
        metadata: ONNX metadata, or None for the keys that Ultralytics writes.
        has_dynamic_size: Whether the imitated model takes any size. The probe never does.
    """

    layout: str
    input_size: tuple[int, int]
    class_count: int
    outputs: tuple[OutputSpec, ...]
    slot_count: int
    batch_size: int | str = 1
    input_name: str = "images"
    input_dtype: str = "float32"
    is_channels_last: bool = False
    has_normalized_boxes: bool = False
    anchors: tuple[float, ...] = DEFAULT_ANCHORS
    class_names: list[str] = field(default_factory=list)
    metadata: dict[str, str] | None = None
    has_dynamic_size: bool = False


def get_default_outputs(layout: str, dtype: str) -> tuple[OutputSpec, ...]:
    """Return the outputs of the usual export in `layout`, with elements of type `dtype`."""
    contents = {
        "yolov5-raw": ["all"],
        "yolov5-rknn": ["all"],
        "yolov8-raw": ["all"],
        "yolov8-rknn": ["boxes", "classes", "class_sum"],
        "yolov8-hailo": ["boxes", "classes"],
    }
    if layout not in contents:
        name = {"yolox": "output", "yolov6": "outputs"}.get(layout, "output0")
        return (OutputSpec(name, "cs" if layout == "yolov8" else "sc", dtype=dtype),)
    axes = "hwc" if layout == "yolov8-hailo" else "chw"
    heads = [(stride, content) for stride in STRIDES for content in contents[layout]]
    return tuple(
        OutputSpec(f"output{index}", axes, stride, content, layout.endswith("raw"), dtype)
        for index, (stride, content) in enumerate(heads)
    )


def build_slot_table(
    input_size: tuple[int, int], anchor_count: int, strides: tuple[int, ...] = STRIDES
) -> Array:
    """Return (S, 4): each slot's column, row, stride and index among all heads' anchors."""
    width, height = input_size
    tables = []
    for head, stride in enumerate(strides):
        shape = (anchor_count, height // stride, width // stride)
        anchor, row, column = np.indices(shape).reshape(3, -1)
        anchor_index = head * anchor_count + anchor
        tables.append(np.column_stack([column, row, np.full(len(row), stride), anchor_index]))
    return np.vstack(tables)
