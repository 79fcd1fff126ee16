"""Reading an application's detections: JSON, CSV, YOLO text, a recording, or drawn images."""

import csv
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolocheck.probe.class_names import ClassNames
from yolocheck.probe.images import register_canvas
from yolocheck.probe.manifest import ProbeError, ProbeImage, ProbeManifest
from yoloref.validation import Array

MAX_FILE_BYTES = 256 * 2**20
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm")
# The names of each field, in order of preference, without separators.
_FIELD_NAMES = {
    "file_name": "filename file image imagename imagepath path imageid",
    "category_id": "categoryid classid class cls label category classname categoryname name",
    "score": "score confidence conf probability prob",
    "bbox": "bbox",
    "x": "x x1 xmin left",
    "y": "y y1 ymin top",
    "x2": "x2 xmax right",
    "y2": "y2 ymax bottom",
    "w": "w width",
    "h": "h height",
}
_EXPECTED_FIELDS = "file_name, category_id, score, and bbox or x, y, w, h or x1, y1, x2, y2"


@dataclass
class Detections:
    """What an application reported, by the name of the image.

    Attributes:
        rows: (D, 6): corners in image pixels, class and score. NaN is a class or a score that was
            not reported, and infinity one that was reported as not finite.
        errors: The message of a failure.
        line_width: The width in pixels of the lines, if the boxes were read from drawn images.
    """

    rows: dict[str, Array] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    line_width: float = 0.0


class _Record(NamedTuple):
    location: str
    fields: dict[str, Any]


def read_detections(
    path: Path, manifest: ProbeManifest, names: list[str] | None = None
) -> Detections:
    """Read the file or directory `path`. `names` are the application's class names, if any."""
    if path.is_dir() and not _list_files(path, (".txt",), manifest):
        return _read_drawn_images(path, manifest)
    if path.is_dir():
        records = _read_yolo_text(path, manifest)
    else:
        text = read_text(path)
        records = (_read_json if text.lstrip().startswith(("[", "{")) else _read_csv)(path, text)
    class_names = ClassNames(manifest, names)
    images = {Path(image.name).stem: image for image in manifest.images}
    detections = Detections()
    rows: dict[str, list[list[float]]] = {}
    for location, fields in records:
        file_name = str(fields["file_name"]).strip()
        image = images.get(Path(file_name.replace("\\", "/")).stem.casefold())
        if not image:
            raise ProbeError(f"{location}: {file_name!r} is none of the probe's images")
        image_rows = rows.setdefault(image.name, [])
        try:
            if fields.get("error"):
                detections.errors[image.name] = str(fields["error"])
            elif "drawings" in fields:
                image_rows += _parse_drawings(fields["drawings"], image, class_names)
            else:
                image_rows.append(_parse_row(fields, class_names))
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise ProbeError(f"{location}: {error}") from None
    detections.rows = {name: np.reshape(values, (-1, 6)) for name, values in rows.items()}
    return detections


def has_swapped_dimensions(error: str) -> bool:
    """Return whether ONNX Runtime's message `error` shows an input with two axes exchanged."""
    pairs = re.findall(r"Got: (\d+) Expected: (\d+)", error)
    return len(pairs) == 2 and pairs[0] == pairs[1][::-1]


def read_text(path: Path) -> str:
    """Return the UTF-8 text of a file of at most `MAX_FILE_BYTES`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ProbeError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ProbeError(f"{path}: not UTF-8; save it as UTF-8") from None


def _parse_number(value: Any, name: str) -> float:
    """Return `value` as a float, and infinity for NaN."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise ValueError(f"expected a number for {name}, got {value!r}") from None
    return math.inf if math.isnan(number) else number


def _parse_row(fields: dict[str, Any], class_names: ClassNames) -> list[float]:
    if "bbox" in fields:
        if not isinstance(fields["bbox"], list) or len(fields["bbox"]) != 4:
            raise ValueError(f"expected [x, y, w, h] for bbox, got {fields['bbox']!r}")
        fields = dict(zip("xywh", fields["bbox"], strict=True)) | {
            key: fields[key] for key in ("category_id", "score") if key in fields
        }
    box = [_parse_number(fields[key], key) for key in "xy"]
    if "x2" in fields and "y2" in fields:
        box += [_parse_number(fields[key], key) for key in ("x2", "y2")]
    else:
        box += [box[k] + _parse_number(fields[key], key) for k, key in enumerate("wh")]
    label = fields["category_id"]
    try:
        class_id: float | None = _parse_number(label, "category_id")
    except ValueError:
        class_id = class_names.find_index(label) if isinstance(label, str) else None
    if class_id is None:
        raise ValueError(f"expected a class index or a known name, got {label!r}; see --names")
    score = _parse_number(fields["score"], "score") if "score" in fields else math.nan
    return [*box, class_id, score]


def _parse_drawings(
    drawings: list[dict[str, Any]], image: ProbeImage, class_names: ClassNames
) -> Iterator[list[float]]:
    """Yield the rows of what `probe record` collected, in the pixels of `image`."""
    for drawing in drawings:
        box = np.array([_parse_number(value, "box") for value in drawing["box"]]).reshape(4)
        if image.boxes and (rectangles := drawing.get("canvas_rectangles")):
            gain, offset = register_canvas(image, rectangles)[1]
            box = (box - offset) / gain
        yield [*box, *class_names.parse_caption(drawing["caption"])]


def _resolve_fields(keys: list[str], location: str) -> dict[str, int] | None:
    """Return the index in `keys` of each field, or None if a required one is missing."""
    normalized = [re.sub(r"[\W_]", "", key).casefold() for key in keys]
    matches = {
        field_name: [i for name in names.split() for i, key in enumerate(normalized) if key == name]
        for field_name, names in _FIELD_NAMES.items()
    }
    indices = {field_name: found[0] for field_name, found in matches.items() if found}
    box_fields = [{"bbox"}, {"x", "y", "x2", "y2"}, {"x", "y", "w", "h"}]
    required = {"file_name", "category_id", "score"}
    if not any(required | fields <= indices.keys() for fields in box_fields):
        return None
    for field_name, found in matches.items():
        # An index beside a name, or a file name beside a path, is no conflict.
        is_repeated = len({normalized[index] for index in found}) < len(found)
        if is_repeated or (len(found) > 1 and field_name not in ("file_name", "category_id")):
            names = " and ".join(repr(keys[index]) for index in found)
            raise ProbeError(f"{location}: both {names} may be the {field_name}; keep one")
    return indices


def _read_json(path: Path, text: str) -> Iterator[_Record]:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            raise ValueError(f"a key is repeated in {[key for key, _ in pairs]}")
        return fields

    try:
        items = json.loads(text, object_pairs_hook=build_object)
    except (RecursionError, ValueError) as error:
        raise ProbeError(f"{path}: invalid JSON: {error}") from None
    if not isinstance(items, list):
        raise ProbeError(f"{path}: expected a list of objects with {_EXPECTED_FIELDS}")
    resolved: dict[tuple[str, ...], dict[str, int] | None] = {}
    for number, item in enumerate(items, 1):
        location = f"{path}, item {number}"
        keys = tuple(item) if isinstance(item, dict) else ()
        if "file_name" in keys and ("drawings" in keys or ("error" in keys and item["error"])):
            yield _Record(location, item)
            continue
        if keys not in resolved:
            resolved[keys] = _resolve_fields(list(keys), location)
        if not (indices := resolved[keys]):
            raise ProbeError(f"{location}: expected {_EXPECTED_FIELDS}; got {list(keys) or item}")
        yield _Record(location, {name: item[keys[index]] for name, index in indices.items()})


def _read_csv(path: Path, text: str) -> Iterator[_Record]:
    lines = text.splitlines()
    for start, separator in ((n, mark) for n in range(min(len(lines), 20)) for mark in ",;\t|"):
        header = lines[start].split(separator)
        if indices := _resolve_fields(header, f"{path}, line {start + 1}"):
            break
    else:
        raise ProbeError(f"{path}: expected JSON, or a header with {_EXPECTED_FIELDS}")
    for number, line in enumerate(lines[start + 1 :], start + 2):
        location = f"{path}, line {number}"
        row = next(csv.reader([line], delimiter=separator), [])
        if not "".join(row).strip() or line == lines[start]:
            continue
        if len(row) <= max(indices.values()) or "".join(row[len(header) :]).strip():
            raise ProbeError(f"{location}: has {len(row)} fields, but the header has {len(header)}")
        yield _Record(location, {name: row[index].strip() for name, index in indices.items()})


def _list_files(
    directory: Path, suffixes: tuple[str, ...], manifest: ProbeManifest
) -> list[tuple[ProbeImage, Path]]:
    """Return the files with one of `suffixes` whose names contain that of a probe image."""
    return [
        (image, path)
        for path in sorted(directory.rglob("*"))
        if path.suffix.casefold() in suffixes
        for image in manifest.images
        if re.search(rf"(?<![a-z]){Path(image.name).stem}(?![a-z])", path.stem.casefold())
    ]


def _read_yolo_text(directory: Path, manifest: ProbeManifest) -> Iterator[_Record]:
    for image, path in _list_files(directory, (".txt",), manifest):
        for number, line in enumerate(read_text(path).splitlines(), 1):
            if not (values := line.split()):
                continue
            location = f"{path}, line {number}"
            try:
                x, y, w, h = np.tile(image.size, 2) * [_parse_number(v, "") for v in values[1:5]]
                if len(values) > 6:
                    raise ValueError
            except ValueError:
                raise ProbeError(f"{location}: expected `class cx cy w h score`") from None
            fields = {"file_name": image.name, "category_id": values[0]}
            fields |= {"score": values[5]} if len(values) > 5 else {}
            yield _Record(location, fields | {"bbox": [x - w / 2, y - h / 2, w, h]})


def _read_drawn_images(directory: Path, manifest: ProbeManifest) -> Detections:
    from yolocheck.probe.drawn_images import read_drawn_boxes

    detections = Detections(line_width=1.0)
    paths: dict[str, Path] = {}
    for image, path in _list_files(directory, _IMAGE_SUFFIXES, manifest):
        if paths.setdefault(image.name, path) != path:
            raise ProbeError(f"both {paths[image.name]} and {path} may be drawn on {image.name}")
        if not image.is_tiny:
            boxes, line_width = read_drawn_boxes(path, image)
            detections.rows[image.name] = np.pad(boxes, ((0, 0), (0, 2)), constant_values=np.nan)
            detections.line_width = max(detections.line_width, line_width)
    if not paths:
        raise ProbeError(f"{directory} has no .txt file or image named after a probe image")
    if not any(map(len, detections.rows.values())):
        raise ProbeError(
            f"no rectangle is drawn on the images in {directory}: "
            "the application detects nothing, or draws other shapes"
        )
    return detections
