"""A deployment, from image file to boxes, whose every step has correct and faulty options.

It shares no code with the probe. To measure how often the probe names two faults at once:

    python tests/probe_pipelines.py [PAIR_COUNT] [SEED]
"""

import functools
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from yolocheck.probe.detections import read_detections
from yolocheck.probe.judge import judge_detections
from yolocheck.probe.make import build_model_spec, make_probe
from yolocheck.probe.manifest import ProbeManifest

ANCHORS = np.reshape(
    [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], (3, 3, 2)
)
NMS_LAYOUTS = ("yolov8", "yolov5", "yolox")
ALL_LAYOUTS = (*NMS_LAYOUTS, "yolo26")
OBJECTNESS_LAYOUTS = ("yolov5", "yolox")
UNIT_RANGE_LAYOUTS = ("yolov8", "yolov5", "yolo26")
SQUARE = (320, 320)
NON_SQUARE = (416, 320)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def convert_to_corner_size(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def convert_to_center_size(boxes):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def convert_from_center_size(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def convert_from_corner_size(boxes):
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


CORRECT_OPTIONS = {
    "plain": {},
    "padded on one side": {"resize": "corner", "fill": 0},
    "stretched": {"resize": "stretch", "iou": 0.7},
    "padded to a square and stretched": {"resize": "square", "iou": 0.3},
    "nearest": {"interpolation": cv2.INTER_NEAREST, "iou": 0.4},
    "cubic on white": {"interpolation": cv2.INTER_CUBIC, "fill": 255, "iou": 0.25},
    "lanczos": {"interpolation": cv2.INTER_LANCZOS4, "score": 0.7},
    "area, integers": {"interpolation": cv2.INTER_AREA, "integers": True},
    "nearest, floored": {
        "interpolation": cv2.INTER_NEAREST,
        "resize": "corner",
        "integers": True,
        "round": int,
    },
    "truncated in the input": {
        "map_back": lambda b, g, p: (
            (convert_from_corner_size(convert_to_corner_size(b) // 1) - p) / g
        )
    },
    "never enlarged": {"enlarge": False, "score": 0.001},
    "class-agnostic NMS": {"agnostic": True, "clip": False},
}


class InjectedFault(NamedTuple):
    """The kind that the probe must report, for these options of `detect_objects`."""

    kind: str
    options: dict
    layouts: tuple = ALL_LAYOUTS
    needs_non_square: bool = False


def inject_mapping(kind, function):
    return InjectedFault(kind, {"map_back": function})


def inject_resize(kind, resize, resize_back, **options):
    return InjectedFault(kind, {"resize": resize, "map_back": resize_back}, **options)


FAULTS = {
    "padding kept": inject_mapping("padding_kept", lambda b, g, p: b / g),
    "padding after scaling": inject_mapping("padding_after_scaling", lambda b, g, p: b / g - p),
    "padding of both sides": inject_mapping("other_resize", lambda b, g, p: (b - 2 * p) / g),
    "padding swapped": inject_mapping("sides_swapped", lambda b, g, p: (b - p[::-1]) / g),
    "gain inverted": inject_mapping("scale_inverted", lambda b, g, p: (b - p) * g),
    "never scaled back": inject_mapping("not_scaled_back", lambda b, g, p: b),
    "one pixel right": inject_mapping("offset", lambda b, g, p: (b - p + (1, 0, 1, 0)) / g),
    "one pixel up": inject_mapping("offset", lambda b, g, p: (b - p - (0, 1, 0, 1)) / g),
    "another input size": inject_mapping("scale", lambda b, g, p: (b - p) / g * 0.96),
    "stretched, unpadded": inject_resize("other_resize", "stretch", "center"),
    "padded, unstretched": inject_resize("other_resize", "center", "stretch"),
    "corner, centred": inject_resize("other_resize", "corner", "center"),
    "gain of the width": inject_resize("one_side_gain", "corner", "width"),
    "input sides swapped": inject_resize("sides_swapped", "center", "swap", needs_non_square=True),
    "centre for corner": InjectedFault(
        "centre_as_corner", {"decode": convert_from_corner_size}, NMS_LAYOUTS
    ),
    "corners decoded again": InjectedFault(
        "corners_as_centre", {"decode": convert_from_center_size}, ("yolo26",)
    ),
    "no grid": InjectedFault("decoding", {"grid": False}, ("yolox",)),
    "corners reported": InjectedFault("corner_as_size", {"report": lambda boxes: boxes}),
    "clipped to swapped sides": InjectedFault("clip_swapped", {"limits": lambda s: s[::-1]}),
    "channels swapped": InjectedFault("channels", {"swap_channels": True}),
    "not divided by 255": InjectedFault(
        "input_too_large", {"normalize": lambda x: x * 255}, UNIT_RANGE_LAYOUTS
    ),
    "divided by 255 again": InjectedFault("input_too_small", {"normalize": lambda x: x / 255}),
    "ImageNet's mean": InjectedFault(
        "input_normalised",
        {"normalize": lambda x: (x - (0.485, 0.456, 0.406)) / 0.226},
        UNIT_RANGE_LAYOUTS,
    ),
    "wrong memory order": InjectedFault("input_scrambled", {"scramble": True}),
    "blue padding": InjectedFault("input_padding", {"fill": (114, 0, 0)}),
    "EXIF ignored": InjectedFault("exif_ignored", {"ignore_exif": True}),
    "transposed output": InjectedFault(
        "layout", {"table": lambda table: table.T.reshape(table.shape)}, ("yolov8",)
    ),
    "sigmoid again": InjectedFault("double_sigmoid", {"activate": sigmoid}),
    "objectness ignored": InjectedFault(
        "objectness_ignored", {"combine": lambda o, c: c}, OBJECTNESS_LAYOUTS
    ),
    "objectness as score": InjectedFault(
        "score", {"combine": lambda o, c: o * (c > 0.25)}, OBJECTNESS_LAYOUTS
    ),
    "corners to NMS": InjectedFault(
        "nms_corners", {"nms_boxes": convert_from_corner_size}, NMS_LAYOUTS
    ),
    "centres to NMS": InjectedFault(
        "nms_centres",
        {"nms_boxes": lambda b: convert_from_corner_size(convert_to_center_size(b))},
        NMS_LAYOUTS,
    ),
    "no NMS": InjectedFault("duplicates", {"iou": np.inf}, NMS_LAYOUTS),
    "NMS at 0.1": InjectedFault("neighbours", {"iou": 0.1}, NMS_LAYOUTS),
    "overlap not clamped": InjectedFault("nms_unclamped", {"min_side": -np.inf}, NMS_LAYOUTS),
    "NMS not sorted": InjectedFault("nms_order", {"sort": False}, NMS_LAYOUTS),
    "classes from 1": InjectedFault("class_offset", {"labels": lambda kept, _: kept + 1}),
    "classes by the loop's counter": InjectedFault(
        "classes", {"labels": lambda kept, every: every[: len(kept)]}, NMS_LAYOUTS
    ),
    "crash on no object": InjectedFault("crash", {"crash_if_empty": True}),
}


class Probe(NamedTuple):
    """A probe's directory, and a function from a batch of inputs to the model's outputs."""

    directory: Path
    manifest: ProbeManifest
    run: object
    is_channels_last: bool = False


def load_probe(directory):
    manifest = ProbeManifest.load(directory)
    if (directory / "model.tflite").exists():
        return Probe(directory, manifest, load_litert(directory / "model.tflite"), True)
    from yolotf.inference.runtimes import import_onnxruntime

    onnxruntime = import_onnxruntime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(directory / "model.onnx", settings)
    (tensor,) = session.get_inputs()
    dtype = np.float16 if "16" in tensor.type else np.float32

    def run(images):
        return [
            x.astype(np.float32) for x in session.run(None, {tensor.name: images.astype(dtype)})
        ]

    return Probe(directory, manifest, run, tensor.shape[3] == 3)


def load_litert(path):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (details,) = interpreter.get_input_details()

    def run(images):
        scale, zero_point = details["quantization"]
        images = np.round(images / scale + zero_point) if scale else images
        interpreter.set_tensor(details["index"], images.astype(details["dtype"]))
        interpreter.invoke()
        return [
            (interpreter.get_tensor(output["index"]).astype(np.float32) - output["quantization"][1])
            * (output["quantization"][0] or 1)
            for output in interpreter.get_output_details()
        ]

    return run


@functools.lru_cache(maxsize=40)
def read_image(content, ignore_exif):
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION * ignore_exif
    return cv2.imdecode(np.frombuffer(content, np.uint8), flags)


def compute_placement(resize, image_size, input_size, options):
    """Return the gain, the scaled size and the padding, each for x and y."""
    input_size = np.array(input_size[::-1] if resize == "swap" else input_size)
    gains = input_size / image_size
    gain = {"stretch": gains, "square": input_size / image_size.max(), "width": gains[[0, 0]]}.get(
        resize, np.full(2, min(gains.min(), np.inf if options.get("enlarge", True) else 1))
    )
    scaled_size = np.array([options.get("round", round)(n + 1e-6) for n in image_size * gain])
    return gain, scaled_size, (input_size - scaled_size) // 2 * (resize in ("center", "swap"))


def preprocess_image(probe, image, options):
    input_size = probe.manifest.input_size
    resize = options.get("resize", "center")
    _, (w, h), (x, y) = compute_placement(resize, np.array(image.shape[1::-1]), input_size, options)
    canvas = np.full((*input_size[::-1], 3), options.get("fill", 114), np.float32)
    interpolation = options.get("interpolation", cv2.INTER_LINEAR)
    canvas[y : y + h, x : x + w] = cv2.resize(image, (w, h), interpolation=interpolation)
    canvas = canvas if probe.manifest.layout == "yolox" else canvas[..., ::-1] / 255
    canvas = canvas[..., ::-1] if options.get("swap_channels") else canvas
    canvas = options.get("normalize", lambda x: x)(canvas)
    orders = [canvas.transpose(2, 0, 1), canvas][:: -1 if probe.is_channels_last else 1]
    data = orders[bool(options.get("scramble"))].reshape(orders[0].shape)
    return np.ascontiguousarray(data, np.float32)


def decode_table(manifest, outputs, options):
    """Return (slots, 4 + scores): centre and size in input pixels, and probabilities."""
    layout = manifest.layout
    width, height = manifest.input_size
    anchor_count = 3 if layout.startswith("yolov5") else 1
    grids = [
        np.indices((anchor_count, height // s, width // s)).reshape(3, -1) for s in (8, 16, 32)
    ]
    cells = np.vstack([grid[:0:-1].T for grid in grids])
    strides = np.repeat((8, 16, 32), [grid.shape[1] for grid in grids])[:, None]
    if len(outputs) == 1:
        table = outputs[0].T.copy() if layout == "yolov8" else outputs[0].copy()
    else:
        maps = [x.transpose(2, 0, 1) if layout == "yolov8-hailo" else x for x in outputs]
        count = len(maps) // 3
        heads = [np.vstack(maps[start : start + count][:2]) for start in range(0, len(maps), count)]
        heads = [x.reshape(anchor_count, len(x) // anchor_count, -1) for x in heads]
        table = np.vstack([row.T for head in heads for row in head])
    table = options.get("table", lambda x: x)(table)
    cells = cells * options.get("grid", True)
    if layout == "yolox":
        table[:, :4] = np.hstack([table[:, :2] + cells, np.exp(table[:, 2:4])]) * strides
    elif layout.startswith("yolov5-") or options.get("decode_anchors"):
        table = sigmoid(table) if layout == "yolov5-raw" else table
        anchors = np.vstack([a[g[0]] for a, g in zip(ANCHORS, grids, strict=True)])
        table[:, :2] = (2 * table[:, :2] - options.get("grid_offset", 0.5) + cells) * strides
        table[:, 2:4] = (2 * table[:, 2:4]) ** 2 * anchors
    elif layout.startswith("yolov8-"):
        weights = np.exp(table[:, :64].reshape(-1, 4, 16))
        distances = weights @ np.arange(16) / weights.sum(axis=2) * (-1, -1, 1, 1)
        corners = (np.tile(cells + options.get("grid_offset", 0.5), 2) + distances) * strides
        scores = sigmoid(table[:, 64:]) if layout == "yolov8-raw" else table[:, 64:]
        table = np.hstack([convert_to_center_size(corners), scores])
    if options.get("denormalize", manifest.has_normalized_boxes):
        table[:, :4] *= (width, height, width, height)
    return table


def suppress_boxes(boxes, scores, labels, options):
    """Return the indices that a greedy NMS keeps."""
    boxes = options.get("nms_boxes", lambda x: x)(boxes)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    order = (
        np.argsort(-scores, kind="stable") if options.get("sort", True) else np.arange(len(boxes))
    )
    kept = []
    while len(order) and len(kept) < 300:
        first, order = order[0], order[1:]
        kept.append(first)
        xy_max = np.minimum(boxes[first, 2:], boxes[order, 2:])
        sides = xy_max - np.maximum(boxes[first, :2], boxes[order, :2])
        overlaps = sides.clip(options.get("min_side", 0)).prod(axis=1)
        ious = overlaps / (areas[first] + areas[order] - overlaps + 1e-9)
        is_rival = (labels[order] == labels[first]) | options.get("agnostic", False)
        order = order[~(is_rival & (ious > options.get("iou", 0.5)))]
    return np.array(kept, int)


def postprocess_outputs(manifest, outputs, image_size, options):
    """Return boxes as corner and size, classes and scores."""
    table = decode_table(manifest, outputs, options)
    if manifest.layout == "yolo26":
        boxes = options.get("decode", lambda x: x)(table[:, :4])
        scores = table[:, 4]
        labels = table[:, 5].round().astype(int)
    else:
        boxes = options.get("decode", convert_from_center_size)(table[:, :4])
        class_scores = table[:, -manifest.class_count :]
        labels = class_scores.argmax(axis=1)
        scores = class_scores.max(axis=1)
        if table.shape[1] - manifest.class_count == 5:
            scores = options.get("combine", np.multiply)(table[:, 4], scores)
    scores = options.get("activate", lambda x: x)(scores)
    kept = np.flatnonzero(scores >= options.get("score", 0.25))
    candidate_labels = labels[kept]
    if manifest.layout != "yolo26":
        kept = kept[suppress_boxes(boxes[kept], scores[kept], labels[kept], options)]
    labels = options.get("labels", lambda x, _: x)(labels[kept], candidate_labels)
    map_back = options.get("map_back", lambda b, g, p: (b - p) / g)
    resize = map_back if isinstance(map_back, str) else options.get("resize", "center")
    gain, _, padding = compute_placement(resize, image_size, manifest.input_size, options)
    map_back = map_back if callable(map_back) else lambda b, g, p: (b - p) / g
    boxes = map_back(boxes[kept], np.tile(gain, 2), np.tile(padding, 2))
    if options.get("clip", True):
        boxes = boxes.clip(0, np.tile(options.get("limits", lambda x: x)(image_size), 2))
    boxes = options.get("report", convert_to_corner_size)(boxes)
    return boxes.astype(int) if options.get("integers") else boxes, labels, scores[kept]


def detect_objects(probe, options):
    """Run the deployment on all of the probe's images, and return its JSON items."""
    items = []
    paths = sorted((probe.directory / "images").iterdir())
    for batch in itertools.batched(paths, options.get("batch_size", 1)):
        images = [
            read_image(path.read_bytes(), options.get("ignore_exif", False)) for path in batch
        ]
        outputs = probe.run(np.stack([preprocess_image(probe, image, options) for image in images]))
        for index, (path, image) in enumerate(zip(batch, images, strict=True)):
            selected = [output[0 if options.get("first_output") else index] for output in outputs]
            image_size = np.array(image.shape[1::-1])
            results = postprocess_outputs(probe.manifest, selected, image_size, options)
            if options.get("crash_if_empty") and not len(results[0]):
                items.append({"file_name": path.name, "error": "IndexError"})
            items += [
                {"file_name": path.name, "bbox": box, "category_id": label, "score": score}
                for box, label, score in zip(*(array.tolist() for array in results), strict=True)
            ]
    return items


def judge_items(probe, items):
    path = probe.directory / "detections.json"
    path.write_text(json.dumps(items))
    return judge_detections(probe.manifest, read_detections(path, probe.manifest))


def list_kinds(probe, options):
    """Return the sorted kinds of the faults that the probe finds in the deployment `options`."""
    return sorted(fault.kind for fault in judge_items(probe, detect_objects(probe, options)).faults)


def list_fault_pairs():
    """Yield each pair of faults that one deployment can have: other options, a common layout."""
    for first, second in itertools.combinations(FAULTS, 2):
        options = [FAULTS[name].options for name in (first, second)]
        layouts = [name for name in FAULTS[first].layouts if name in FAULTS[second].layouts]
        merged = options[0] | options[1]
        # Without padding or without NMS, their other faults have no effect.
        has_no_effect = ("fill" in merged and merged.get("resize") == "stretch") or (
            merged.get("iou") == np.inf and merged.keys() & {"nms_boxes", "min_side", "sort"}
        )
        if layouts and not options[0].keys() & options[1].keys() and not has_no_effect:
            yield first, second, layouts


def measure_fault_pairs(get_probe, pair_count, seed):
    """Return a description of each random pair that does not get both its kinds and no other."""
    generator = random.Random(seed)
    failures = []
    for *names, layouts in generator.sample(list(list_fault_pairs()), pair_count):
        first, second = (FAULTS[name] for name in names)
        needs_non_square = first.needs_non_square or second.needs_non_square
        layout = generator.choice(layouts)
        probe = get_probe(layout, NON_SQUARE if needs_non_square else SQUARE)
        kinds = list_kinds(probe, first.options | second.options)
        if kinds != sorted([first.kind, second.kind]):
            failures.append(f"{names} in {layout}: {kinds}")
    return failures


def create_probe(directory, layout, input_size=SQUARE, class_count=80, **settings):
    spec = build_model_spec(layout, input_size, class_count, **settings)
    make_probe(spec, directory, settings.get("model_format", "onnx"))
    return load_probe(directory)


if __name__ == "__main__":
    pair_count = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    with tempfile.TemporaryDirectory() as root:
        get_probe = functools.cache(lambda *key: create_probe(Path(root, str(key)), *key))
        failures = measure_fault_pairs(
            get_probe, pair_count, int(sys.argv[2]) if len(sys.argv) > 2 else 0
        )
    print(*failures, sep="\n")
    print(f"{pair_count - len(failures)} of {pair_count} pairs get both causes and no other")
