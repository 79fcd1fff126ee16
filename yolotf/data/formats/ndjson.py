"""Ultralytics' NDJSON: a line that describes the data set, and then a line for each image."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance.)

from pathlib import Path

from yolotf.data.classes import ClassList, resolve_class
from yolotf.data.formats.annotation_table import AnnotationTable, ImageRecord
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.fields import BoxAttributes, Schema
from yolotf.data.formats.geometry import bound_polygon, convert_cxcywh
from yolotf.data.formats.sniffing import FileSample
from yolotf.data.formats.splits import SplitName, parse_split
from yolotf.data.formats.text import read_json_lines
from yolotf.errors import InputError

# The key of each task's shapes. An image that has several describes the same objects in each.
_SHAPE_KEYS = {"detect": "boxes", "pose": "pose", "segment": "segments", "obb": "obb"}


class _Header(Schema):
    unused_fields = ("name", "description", "kpt_shape", "kpt_names", "flip_idx")

    task: str = "detect"
    class_names: dict[int, str] | list[str] = []
    path: str | None = None  # The directory that has images/train and images/val.


class _Image(Schema):
    file: str
    split: str | None = None
    annotations: dict[str, list[list[float] | int]] | None = None


def detect(sample: FileSample) -> bool:
    """Whether the file starts with a JSON object that has the keys `type` and `class_names`."""
    return sample.has_keys("type", "class_names", bracket="{")


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return a table for each split in the file. No URL is fetched."""
    (line_number, value), *rows = read_json_lines(path) or [(1, {})]
    header = context.convert(value, _Header, path, f"line {line_number}")
    names = header.class_names
    classes = ClassList.from_pairs(
        names.items() if isinstance(names, dict) else enumerate(names), path
    )
    base = header.path and context.files.resolve_path(header.path, [path.parent])
    tables: dict[SplitName, AnnotationTable] = {}
    for line_number, value in rows:
        row = context.convert(value, _Image, path, f"line {line_number}")
        split = SplitName(parse_split(row.split)) if row.split else context.get_split(path)
        if row.split and split.value is None:
            cause = f"the split {row.split!r} is not train, val or test"
            raise InputError(f"{path}, line {line_number}: {cause}")
        if split not in tables:
            tables[split] = AnnotationTable(split, "line", classes, is_normalized=True)
        table = tables[split]
        if row.annotations is None:
            table.diagnostics.unannotated_images.append(row.file)
            continue
        if base:
            image = context.files.get_child(base, "images", row.split or "", row.file)
            image_index = table.add_image(ImageRecord(image, row.file, str(path)))
        else:
            image_index = context.add_image(table, row.file, path)
        for key in set(row.annotations) - {*_SHAPE_KEYS.values(), "classification"}:
            context.add_unknown_field(path, f"line {line_number}", key, "the boxes")
            table.mark_unread_labels(image_index)
        keys = _SHAPE_KEYS.get(header.task, "boxes"), *_SHAPE_KEYS.values()
        key = next(filter(row.annotations.get, keys), "boxes")
        for shape in row.annotations.get(key, []):
            with table.catch_errors(image_index, line_number):
                _add_shape(table, image_index, line_number, key, shape)
    images = [image for table in tables.values() for image in table.images]
    if images and not any(image.image for image in images):
        table.reject_file(
            path, "none of its images is here, and no URL is fetched: put them beside it"
        )
    return list(tables.values())


def _add_shape(
    table: AnnotationTable, image_index: int, line_number: int, key: str, shape: list[float] | int
) -> None:
    if isinstance(shape, int) or len(shape) < 5 or (key == "boxes" and len(shape) > 6):
        raise ValueError(f"expected a class and a shape in {key!r}, got {shape}")
    corners = (
        bound_polygon(shape[1:]) if key in ("segments", "obb") else convert_cxcywh(*shape[1:5])
    )
    score = shape[5] if key == "boxes" and len(shape) == 6 else None
    name = resolve_class(f"{shape[0]:.9g}", table.classes)
    table.add_box(image_index, line_number, name, corners, BoxAttributes(score=score))
