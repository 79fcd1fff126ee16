"""Hugging Face's `metadata.jsonl`: a line of JSON for each image."""

from pathlib import Path
from typing import Any

import msgspec

from yolotf.data.classes import resolve_class
from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.box_layouts import XYWH, require_xywh_by_area
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.fields import Schema, is_attribute, parse_attributes
from yolotf.data.formats.geometry import Box, convert_xywh
from yolotf.data.formats.sniffing import FileSample
from yolotf.data.formats.text import read_json_lines

_CLASS_KEYS = ("category", "categories", "label", "labels", "category_id")
_KNOWN_KEYS = {"bbox", "id", "area", "segmentation", *_CLASS_KEYS}


class _Row(Schema):
    file_name: str
    objects: dict[str, list[Any]] | list[dict[str, Any]] | None = None


def detect(sample: FileSample) -> bool:
    """Whether the file has JSON objects with the keys `file_name` and `objects`."""
    return sample.has_keys("file_name", "objects", bracket="{")


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return the table of one file."""
    classes = context.find_classes([path.parent, context.root])
    table = AnnotationTable(context.get_split(path), "line", classes, box_layout=XYWH)
    boxes = []
    areas = []
    for line_number, value in read_json_lines(path):
        record = f"line {line_number}"
        row = context.convert(value, _Row, path, record)
        if row.objects is None:
            table.diagnostics.unannotated_images.append(row.file_name)
            continue
        image_index = context.add_image(table, row.file_name, path)
        with table.catch_errors(image_index, line_number):
            objects = row.objects if isinstance(row.objects, list) else _transpose(row.objects)
            for fields in objects:
                if "bbox" not in fields:
                    raise ValueError(f"expected the key bbox, got {', '.join(fields)}")
                unknown = [item for item in fields.items() if not is_attribute(item[0])]
                context.check_fields(unknown, path, record, known_keys=_KNOWN_KEYS)
                _add_object(table, image_index, line_number, fields)
                if isinstance(fields.get("area"), int | float):
                    boxes.append(fields["bbox"])
                    areas.append(fields["area"])
    require_xywh_by_area(boxes, areas, path)
    return [table]


def _transpose(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    columns = {key: column for key, column in columns.items() if column}
    if len({len(column) for column in columns.values()}) > 1:
        counts = ", ".join(f"{len(column)} {key}" for key, column in columns.items())
        raise ValueError(f"the lists in objects differ in length: {counts}")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _add_object(
    table: AnnotationTable, image_index: int, line_number: int, fields: dict[str, Any]
) -> None:
    try:
        corners = convert_xywh(*msgspec.convert(fields.get("bbox"), Box, strict=False))
    except msgspec.ValidationError:
        raise ValueError(f"expected a bbox of 4 numbers, got {fields.get('bbox')}") from None
    labels = {key: fields[key] for key in _CLASS_KEYS if fields.get(key) is not None}
    names = {label for label in labels.values() if isinstance(label, str)}
    names = names or {resolve_class(str(label), table.classes) for label in labels.values()}
    if len(names) > 1:
        raise ValueError(f"{' and '.join(labels)} give different classes; remove one")
    table.add_box(image_index, line_number, "".join(names), corners, parse_attributes(fields))
