"""The correct and the faulty ways in which an application moves boxes from input to report.

A pipeline has five steps: it resizes the image, decodes the output, maps boxes back to the image,
clips them and reports them. Boxes are corners (..., images, candidates, 4).
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from yolocheck.probe.layouts import DEFAULT_ANCHORS, LAYOUTS, build_slot_table
from yolocheck.probe.manifest import ProbeManifest
from yolocheck.probe.verdict import Fault
from yoloref.validation import Array

_SWAP_AXES = [1, 0, 3, 2]


class Resize(NamedTuple):
    """A way to fit an image into the input: `input box = gain × image box + padding`.

    Attributes:
        description: Completes "the image is".
        compute_gain: From the image's size and the input's, each as (..., 4): w, h, w, h.
        is_centered: Whether the padding is on both sides.
    """

    description: str
    compute_gain: Callable[[Array, Array], Array]
    is_centered: bool
    fault: Fault | None = None

    def compute_mapping(self, image_size: Array, input_size: Array) -> tuple[Array, Array]:
        """Return the gain and the padding, each of the shape of `image_size`."""
        gain = np.broadcast_to(self.compute_gain(image_size, input_size), image_size.shape)
        return gain, (input_size - image_size * gain) / 2 * self.is_centered


class Context(NamedTuple):
    """What a step may use. `image_size`, `gain` and `padding` are (images, 1, 4)."""

    image_size: Array
    input_size: Array
    gain: Array
    padding: Array


class Step(NamedTuple):
    """A function of boxes and a context, and the fault that it represents, if any."""

    apply: Callable[[Array, Context], Array]
    fault: Fault | None = None


class Pipeline(NamedTuple):
    """A hypothesis about an application."""

    resize: Resize
    decode: Step
    map_back: Step
    clip: Step
    report: Step

    @property
    def faults(self) -> list[Fault]:
        """The faults of all steps."""
        return [step.fault for step in self if step.fault]


IDENTITY = Step(lambda boxes, _: boxes)
MAP_BACK = Step(lambda boxes, context: (boxes - context.padding) / context.gain)


def convert_to_center_size(boxes: Array) -> Array:
    """Convert corners to centre and size."""
    xy_min, xy_max = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([(xy_min + xy_max) / 2, xy_max - xy_min], axis=-1)


def convert_from_corner_size(boxes: Array) -> Array:
    """Convert the top left corner and the size to corners."""
    return np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)


def convert_from_center_size(boxes: Array) -> Array:
    """Convert centre and size to corners."""
    centers, sizes = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)


def _compute_letterbox_gain(image_size: Array, input_size: Array) -> Array:
    return np.asarray((input_size / image_size).min(axis=-1, keepdims=True))


def _compute_square_gain(image_size: Array, input_size: Array) -> Array:
    return np.asarray(input_size / image_size.max(axis=-1, keepdims=True))


_ONE_SIDE_GAINS: list[tuple[str, Callable[[Array, Array], Array]]] = [
    ("width", lambda image, target: (target / image)[..., :1]),
    ("height", lambda image, target: (target / image)[..., 1:2]),
]
# On a square input, these equal the letterbox's gain.
_LONGER_SIDE_GAINS: list[tuple[str, Callable[[Array, Array], Array]]] = [
    ("longer side", _compute_square_gain),
    ("longer side", lambda image, target: _compute_square_gain(image, target.max())),
    (
        "longer side",
        lambda image, target: np.where(
            image[..., :1] > image[..., 1:2], (target / image)[..., :1], (target / image)[..., 1:2]
        ),
    ),
]


def _list_resizes(is_square: bool) -> list[Resize]:
    resizes = [
        Resize("padded on both sides", _compute_letterbox_gain, True),
        Resize("padded on one side", _compute_letterbox_gain, False),
        Resize("stretched", lambda image, target: target / image, False),
    ]
    if not is_square:
        resizes += [
            Resize("padded to a square on both sides and stretched", _compute_square_gain, True),
            Resize("padded to a square on one side and stretched", _compute_square_gain, False),
        ]
    cropped = Fault("cropped", "the image is cropped to its middle, and objects are lost")
    resizes.append(
        Resize(
            "cropped to its middle",
            lambda image, target: (target / image).max(axis=-1, keepdims=True),
            True,
            cropped,
        )
    )
    for (side, compute_gain), is_centered in product(_ONE_SIDE_GAINS, (True, False)):
        cause = f"the image is scaled by the gain of its {side} alone, and objects are cut off"
        fault = Fault("one_side_gain", cause)
        resizes.append(Resize(f"scaled to its {side}", compute_gain, is_centered, fault))
    return resizes


def _list_decoding_faults(manifest: ProbeManifest) -> Iterator[Step]:
    def build_step(kind: str, cause: str, function: Callable[[Array], Array]) -> Step:
        """`function` takes centre and size, and returns corners."""
        return Step(lambda boxes, _: function(convert_to_center_size(boxes)), Fault(kind, cause))

    def build_layout_step(layout: str, reading: str, function: Callable[[Array], Array]) -> Step:
        cause = (
            f"the output is read as {reading}, which this probe's is not; "
            f"if the application's own model has that layout, make the probe with {layout}"
        )
        return build_step("layout", cause, lambda boxes: convert_from_center_size(function(boxes)))

    yield build_step(
        "centre_as_corner", "a box's centre is taken for its corner", convert_from_corner_size
    )
    yield build_step("size_as_corner", "centre and size are taken for two corners", lambda b: b)
    yield Step(
        lambda boxes, _: convert_from_center_size(boxes),
        Fault("corners_as_centre", "two corners are taken for centre and size"),
    )
    yield Step(
        lambda boxes, _: convert_from_corner_size(boxes),
        Fault("corner_as_size", "a box's far corner is taken for its size"),
    )
    yield Step(
        lambda boxes, _: boxes[..., _SWAP_AXES], Fault("axes_swapped", "x and y are swapped")
    )
    yield build_step(
        "size_not_halved",
        "corners are the centre ± the whole size, and not half of it",
        lambda boxes: convert_from_center_size(boxes * (1, 1, 2, 2)),
    )
    input_size = np.tile(manifest.input_size, 2)
    if manifest.has_normalized_boxes:
        yield build_layout_step("--format onnx", "boxes in pixels", lambda b: b / input_size)
    else:
        yield build_layout_step("--format litert", "normalised boxes", lambda b: b * input_size)

    layout = LAYOUTS[manifest.layout]
    strides = np.array([[candidate.stride] for candidate in manifest.candidates])
    if layout.has_raw_heads:
        for sign, error in (1, "too far right and down"), (-1, "too far left and up"):
            cause = f"boxes are half a cell {error}: the grid's offset of 0.5 is wrong"
            shift = Step(lambda b, _, sign=sign: b + sign * strides / 2)  # type: ignore[misc]
            yield shift._replace(fault=Fault("decoding", cause))
        return
    slots = [candidate.slot for candidate in manifest.candidates]
    table = build_slot_table(manifest.input_size, layout.anchor_count)
    if max(slots) >= len(table) or layout.box_coding == "corners":
        return
    cells = np.pad(table[slots, :2], ((0, 0), (0, 2)))
    is_center = np.array([True, True, False, False])
    if layout.box_coding == "yolox":
        yield build_step(
            "decoding",
            "the cell is not added: a centre is (output + cell) × stride",
            lambda boxes: convert_from_center_size(boxes - cells * strides),
        )
        yield build_layout_step(
            "--layout yolov6",
            "decoded boxes",
            lambda b: np.where(is_center, b / strides - cells, np.log(b.clip(1e-3) / strides)),
        )
    elif layout.anchor_count > 1:
        anchors = np.tile(np.reshape(DEFAULT_ANCHORS, (-1, 2))[table[slots, 3]], 2)
        yield build_layout_step(
            "--layout yolov5-undecoded",
            "boxes that are still to be decoded with anchors",
            lambda b: np.where(is_center, (2 * b - 0.5 + cells) * strides, 4 * b**2 * anchors),
        )


def _list_mapping_faults(resize: Resize, resizes: list[Resize], is_square: bool) -> Iterator[Step]:
    def build_steps(fault: Fault, other: Resize, swap: str = "") -> Iterator[Step]:
        """Map back with the gain of `other`, and with its padding or with the true one."""

        def compute_mapping(context: Context) -> tuple[Array, Array]:
            return other.compute_mapping(
                context.image_size[..., _SWAP_AXES] if swap == "image" else context.image_size,
                context.input_size[_SWAP_AXES] if swap == "input" else context.input_size,
            )

        yield Step(lambda b, c: (b - compute_mapping(c)[1]) / compute_mapping(c)[0], fault)
        if resize.is_centered:
            yield Step(lambda b, c: (b - c.padding) / compute_mapping(c)[0], fault)

    if resize.is_centered:
        cause = "the padding is not taken off the boxes"
        yield Step(lambda b, c: b / c.gain, Fault("padding_kept", cause))
        cause = "the padding is taken off after the boxes are scaled back, and not before"
        yield Step(lambda b, c: b / c.gain - c.padding, Fault("padding_after_scaling", cause))
        cause = "the padding is added, and not taken off"
        yield Step(lambda b, c: (b + c.padding) / c.gain, Fault("padding_added", cause))
        cause = "the horizontal and the vertical padding are swapped in mapping boxes back"
        yield Step(
            lambda b, c: (b - c.padding[..., _SWAP_AXES]) / c.gain, Fault("sides_swapped", cause)
        )
        yield Step(
            lambda b, c: b - c.padding, Fault("not_scaled_back", "boxes are not scaled back")
        )
    yield Step(lambda b, _: b, Fault("not_scaled_back", "boxes are left in the input's pixels"))
    cause = "boxes are multiplied by the gain, and not divided"
    yield Step(lambda b, c: (b - c.padding) * c.gain, Fault("scale_inverted", cause))
    for swap in ["image"] if is_square else ["input", "image"]:
        cause = f"the {swap}'s width and height are swapped in mapping boxes back"
        yield from build_steps(Fault("sides_swapped", cause), resize, swap)
    for other in resizes:
        if other is not resize and (not other.fault or other.fault.kind == "cropped"):
            cause = (
                f"the image is {resize.description}, "
                f"but boxes are mapped back as if it were {other.description}"
            )
            if (resize, other) == (resizes[1], resizes[0]):
                cause += "; or the padding of both sides is taken off, and not that of one"
            yield next(build_steps(Fault("other_resize", cause), other))
    for side, compute_gain in _ONE_SIDE_GAINS + ([] if is_square else _LONGER_SIDE_GAINS):
        fault = Fault("one_side_gain", f"boxes are mapped back with the gain of the {side} alone")
        yield from build_steps(fault, resize._replace(compute_gain=compute_gain))


_CLIPPINGS = [
    Step(lambda boxes, context: boxes.clip(0, context.image_size)),
    Step(
        lambda boxes, context: boxes.clip(0, context.image_size[..., _SWAP_AXES]),
        Fault("clip_swapped", "x is clipped to the image's height, and y to its width"),
    ),
]
_REPORT_FAULTS = [
    Step(
        lambda boxes, _: convert_from_corner_size(boxes),
        Fault("corner_as_size", "a box's far corner is reported as its size"),
    ),
    Step(
        lambda boxes, _: convert_from_corner_size(convert_to_center_size(boxes)),
        Fault("centre_as_corner", "a box's centre is taken for its corner"),
    ),
    Step(
        lambda boxes, _: np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], -1),
        Fault("size_as_corner", "a box's size is reported as its far corner"),
    ),
    Step(
        lambda boxes, context: boxes / context.image_size,
        Fault("fractions", "boxes are reported in fractions of the image, and not in pixels"),
    ),
    Step(lambda boxes, _: boxes[..., _SWAP_AXES], Fault("axes_swapped", "x and y are swapped")),
    Step(
        lambda b, context: (
            b[..., [0, 3, 2, 1]] * (1, -1, 1, -1) + context.image_size * (0, 1, 0, 1)
        ),
        Fault("upside_down", "y counts from the bottom"),
    ),
]


def list_correct_pipelines(manifest: ProbeManifest) -> list[Pipeline]:
    """Return the pipelines with no fault."""
    resizes = _list_resizes(manifest.input_size[0] == manifest.input_size[1])
    steps = IDENTITY, MAP_BACK, _CLIPPINGS[0], IDENTITY
    return [Pipeline(resize, *steps) for resize in resizes if not resize.fault]


def list_faulty_pipelines(manifest: ProbeManifest) -> list[list[Pipeline]]:
    """Return the pipelines with one fault, and those with two."""
    is_square = manifest.input_size[0] == manifest.input_size[1]
    resizes = _list_resizes(is_square)
    decodings = [IDENTITY, *_list_decoding_faults(manifest)]
    pipelines: list[list[Pipeline]] = [[], []]
    for resize in resizes:
        mappings = [MAP_BACK, *_list_mapping_faults(resize, resizes, is_square)]
        for steps in product(decodings, mappings, _CLIPPINGS, [IDENTITY, *_REPORT_FAULTS]):
            pipeline = Pipeline(resize, *steps)
            if 0 < (fault_count := len(pipeline.faults)) <= len(pipelines):
                pipelines[fault_count - 1].append(pipeline)
    return pipelines


def add_adjustment(pipeline: Pipeline, kind: str, amounts: Array) -> Pipeline:
    """Return `pipeline` with one more fault, whose two `amounts` along x and y are free.

    `kind` is `offset` or `size`, in input pixels; or `scale` or `input_scale`, a relative error
    after or before the padding is taken off. The fault itself is `describe_adjustment`'s.
    """
    values = np.tile(amounts, 2)
    map_back = pipeline.map_back.apply
    functions: dict[str, Callable[[Array, Context], Array]] = {
        "offset": lambda boxes, context: map_back(boxes + values, context),
        "size": lambda boxes, context: map_back(boxes + values * (-0.5, -0.5, 0.5, 0.5), context),
        "scale": lambda boxes, context: map_back(boxes, context) * (1 + values),
        "input_scale": lambda boxes, context: map_back(boxes * (1 + values), context),
    }
    return pipeline._replace(map_back=pipeline.map_back._replace(apply=functions[kind]))


def describe_adjustment(kind: str, amounts: Array) -> Fault:
    """Return the fault that `add_adjustment` adds with the same arguments."""
    x, y = amounts
    if kind == "offset":
        return Fault(kind, f"boxes are moved by ({x:+.1f}, {y:+.1f}) input pixels")
    if kind == "size":
        return Fault(kind, f"the sizes of boxes are off by ({x:+.1f}, {y:+.1f}) input pixels")
    cause = f"boxes are scaled by ({1 + x:.3f}, {1 + y:.3f}): the input size or the gain is wrong"
    return Fault("scale", cause)
