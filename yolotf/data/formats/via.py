"""The VGG Image Annotator, versions 1 and 2: a project, or its export as JSON or CSV."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance.)

import math
from pathlib import Path
from typing import Any, NamedTuple

from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.csv_rows import iter_records
from yolotf.data.formats.fields import Schema, is_attribute, parse_attributes
from yolotf.data.formats.geometry import Box, bound_ellipse, bound_points, convert_xywh
from yolotf.data.formats.sniffing import FileSample
from yolotf.data.formats.text import parse_json, read_json
from yolotf.errors import InputError

_CLASS_KEYS = ("class", "label", "category", "type", "object", "name")
_SHAPE_KEYS = {
    *("name", "x", "y", "width", "height", "cx", "cy", "r", "rx", "ry", "theta"),
    *("all_points_x", "all_points_y"),
}


class _Region(Schema):
    shape_attributes: dict[str, Any]
    region_attributes: dict[str, Any] = {}


class _Image(Schema):
    filename: str
    regions: list[_Region] | dict[str, _Region] = []


class _Row(NamedTuple):
    filename: str
    record: str
    region: _Region | None  # None for an image that has no region.


def detect(sample: FileSample) -> bool:
    """Whether the file is VIA's JSON or CSV."""
    is_csv = sample.has_line(r".*region.?shape.?attributes")
    return is_csv or sample.has_keys("regions", "filename", bracket="{")


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return the table of one file. VIA cannot mark an image as background."""
    is_json = FileSample(path).is_json
    table = AnnotationTable(context.get_split(path), "region" if is_json else "line")
    rows = _read_json_rows(path, context) if is_json else _read_csv_rows(path, context)
    class_key = _choose_class_key([row.region for row in rows if row.region], path)
    image_indices: dict[str, int] = {}
    for name, record, region in rows:
        if region is None:
            table.diagnostics.unannotated_images.append(name)
            continue
        if name not in image_indices:
            image_indices[name] = context.add_image(table, name, path)
        location = f"{table.record_type} {record}"
        context.check_fields(
            region.shape_attributes.items(),
            path,
            location,
            is_geometry=True,
            known_keys=_SHAPE_KEYS,
        )
        if region.shape_attributes.get("name") == "rect":
            context.check_angles(region.region_attributes, path, location, reads_rotation=False)
        with table.catch_errors(image_indices[name], record):
            corners = _parse_corners(region.shape_attributes)
            if corners is None:
                table.skip_shape(image_indices[name], "point")
                continue
            value = region.region_attributes.get(class_key, "") if class_key else "object"
            labels = [key for key in value if value[key]] if isinstance(value, dict) else [value]
            attributes = parse_attributes(region.region_attributes)
            for label in labels or [""]:
                table.add_box(image_indices[name], record, str(label), corners, attributes)
    return [table]


def _read_json_rows(path: Path, context: ReadContext) -> list[_Row]:
    content = context.convert(read_json(path), dict, path)
    images = context.convert(content.get("_via_img_metadata", content), dict[str, _Image], path)
    rows = []
    for image in images.values():
        regions = image.regions.values() if isinstance(image.regions, dict) else image.regions
        rows += [
            _Row(image.filename, f"{number} of {image.filename}", region)
            for number, region in enumerate(regions, 1)
        ] or [_Row(image.filename, "", None)]
    return rows


def _read_csv_rows(path: Path, context: ReadContext) -> list[_Row]:
    json_keys = "regionshapeattributes", "regionattributes", "fileattributes"
    rows = []
    for line_number, cells in iter_records(path, "filename", *json_keys[:2]):
        record = f"line {line_number}"
        shape, attributes, file_attributes = (
            context.convert(
                parse_json(cells.get(key) or "{}", f"{path}, {record}"), dict, path, record
            )
            for key in json_keys
        )
        context.check_fields(file_attributes.items(), path, record)
        region = _Region(shape, attributes) if shape else None
        rows.append(_Row(cells["filename"], str(line_number), region))
    return rows


def _choose_class_key(regions: list[_Region], path: Path) -> str | None:
    """Return the region attribute that holds the class. The user chose its name."""
    used_keys = {
        key for region in regions for key, value in region.region_attributes.items() if value
    }
    keys = sorted(key for key in used_keys if not is_attribute(key))
    named = [key for key in keys if key.casefold() == "class"]
    named = named or [key for key in keys if key.casefold() in _CLASS_KEYS]
    if len(keys) > 1 and len(named) != 1:
        raise InputError(
            f"{path}: the class could be any of the region attributes {', '.join(named or keys)}; "
            "name just one of them `class`"
        )
    return next(iter(named or keys), None)


def _parse_corners(shape: dict[str, Any]) -> Box | None:
    def get_numbers(*keys: str) -> list[float]:
        return [float(shape[key]) for key in keys]

    try:
        match shape["name"]:
            case "rect":
                return convert_xywh(*get_numbers("x", "y", "width", "height"))
            case "circle":
                return bound_ellipse(*get_numbers("cx", "cy", "r", "r"))
            case "ellipse":
                x, y, radius_x, radius_y = get_numbers("cx", "cy", "rx", "ry")
                return bound_ellipse(x, y, radius_x, radius_y, math.degrees(shape.get("theta", 0)))
            case "polygon" | "polyline":
                xs, ys = (map(float, shape[f"all_points_{axis}"]) for axis in "xy")
                return bound_points(zip(xs, ys, strict=True))
            case "point":
                return None
    except (KeyError, TypeError) as error:
        raise ValueError(f"shape_attributes lacks a number: {error}") from None
    raise ValueError(f"unknown shape {shape['name']!r}")
