"""Datumaro's own JSON, which CVAT exports too: a file for each subset."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance.)

from pathlib import Path
from typing import Any

import msgspec

from yolotf.data.classes import ClassList, resolve_class
from yolotf.data.formats.annotation_table import AnnotationTable, Shape
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.fields import Schema, parse_attributes
from yolotf.data.formats.geometry import (
    Box,
    bound_ellipse,
    bound_polygon,
    bound_rotated_box,
    convert_xywh,
)
from yolotf.data.formats.sniffing import FileSample
from yolotf.data.formats.text import read_json

_TYPES_WITH_AREA = ("bbox", "polygon", "ellipse", "mask")
_TYPES_WITHOUT_AREA = ("points", "polyline", "skeleton")
_IMAGE_LEVEL_TYPES = ("label", "caption", "hash_key")


class _Rle(msgspec.Struct):
    counts: str
    size: tuple[int, int]


class _Annotation(Schema):
    unused_fields = ("elements", "visibility", "caption", "position", "rotation", "scale")

    type: str
    label_id: int | None = None
    bbox: list[float] = []
    points: list[float] = []
    rle: _Rle | None = None
    group: int | None = None
    attributes: dict[str, Any] = {}


class _Image(Schema):
    path: str | None = None
    size: tuple[float, float] | None = None


class _Item(Schema):
    unused_fields = ("attr",)

    id: str | int
    annotations: list[_Annotation] = []
    image: _Image | None = None


class _Label(msgspec.Struct):
    name: str


class _Labels(msgspec.Struct):
    labels: list[_Label] = []


class _File(Schema):
    unused_fields = ("info", "infos")

    categories: dict[str, _Labels]
    items: list[_Item]


def detect(sample: FileSample) -> bool:
    """Whether the file is a JSON object with Datumaro's keys."""
    return sample.has_keys("items", "categories", "label", "labels", bracket="{")


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return the table of one subset's file."""
    file = context.convert(read_json(path), _File, path)
    classes = ClassList(
        [item.name for item in file.categories.get("label", _Labels()).labels], path
    )
    table = AnnotationTable(context.get_split(path), "annotation", classes)
    for item in file.items:
        image = item.image or _Image()
        name = image.path or str(item.id)
        image_index = context.add_image(table, name, path, image.size, subset=path.stem)
        shapes = []
        for number, annotation in enumerate(item.annotations, 1):
            record = f"{number} of {item.id}"
            if annotation.type == "bbox":
                context.check_angles(annotation.attributes, path, f"annotation {record}")
            if annotation.type in _TYPES_WITH_AREA:
                with table.catch_errors(image_index, record):
                    shapes.append(_parse_shape(annotation, record, classes))
            elif annotation.type not in _IMAGE_LEVEL_TYPES:
                table.skip_shape(image_index, annotation.type)
                if annotation.type not in _TYPES_WITHOUT_AREA:
                    location = f"annotation {record}"
                    context.add_unknown_field(path, location, annotation.type, "the boxes")
        table.add_shapes(image_index, shapes)
    return [table]


def _parse_shape(annotation: _Annotation, record: str, classes: ClassList) -> Shape:
    name = "" if annotation.label_id is None else resolve_class(str(annotation.label_id), classes)
    attributes = parse_attributes(annotation.attributes, annotation.attributes.get("rotation"))
    corners = _parse_corners(annotation, attributes.rotation)
    is_rectangle = annotation.type == "bbox"
    return Shape(record, name, corners, attributes, annotation.group or None, is_rectangle)


def _parse_corners(annotation: _Annotation, rotation: float) -> Box:
    if annotation.type == "polygon":
        return bound_polygon(annotation.points)
    if annotation.type == "mask":
        if annotation.rle is None:
            raise ValueError("the mask has no rle")
        from hotcoco import mask

        rle = {"counts": annotation.rle.counts, "size": list(annotation.rle.size)}
        return convert_xywh(*map(float, mask.toBbox(rle)))
    values = annotation.bbox if annotation.type == "bbox" else annotation.points
    if len(values) != 4:
        raise ValueError(f"expected 4 numbers for the {annotation.type}, got {len(values)}")
    if annotation.type == "bbox":
        return bound_rotated_box(convert_xywh(*values), rotation)
    x1, y1, x2, y2 = values  # Of the ellipse before its rotation.
    return bound_ellipse((x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2, rotation)
