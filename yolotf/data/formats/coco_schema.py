"""Decoding COCO JSON, quickly for a file that has only standard fields and valid records."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgspec

from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.box_layouts import require_xywh_by_polygon
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.geometry import Box, bound_polygon
from yolotf.data.formats.text import MAX_TABLE_BYTES, read_bytes, read_json, read_text
from yolotf.errors import InputError

Id = int | str
# Python writes these, and JSON does not allow them.
_NOT_FINITE = re.compile(rb"(?<=[:,\[\s])(NaN|-?Infinity)(?=\s*[,}\]])")
_OTHER_LAYOUT = re.compile(r"c_?x|x_?c|cent(er|re)|xyxy|x_?(2|max)|voc|yolo", re.IGNORECASE)
_POLYGON_SAMPLE_BYTES = 2**17


class _SkippedArray(msgspec.Struct, array_like=True, gc=False):
    """Any JSON array. Its items are not decoded, so polygons cost no memory."""


class _SkippedObject(TypedDict):
    """Any JSON object. It is decoded as an empty dict."""


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None
    annotated: bool | None = None  # From COCO Annotator.


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    id: Id | None = None
    area: float | None = None
    iscrowd: bool | float | None = False
    ignore: bool | float | None = False
    difficult: bool | float | None = False
    attributes: dict[str, Any] | list[Any] | None = None
    score: float | None = None
    segmentation: _SkippedArray | _SkippedObject | str | float | None = None


class Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: Any = None
    keypoints: Any = None


class CocoFile(NamedTuple):
    images: Sequence[Image]
    categories: Sequence[Category]
    annotations: Sequence[Annotation]
    info: Any


class _StandardImage(Image, forbid_unknown_fields=True, gc=False):
    license: Any = None
    coco_url: Any = None
    flickr_url: Any = None
    date_captured: Any = None
    extra: _SkippedObject | None = None  # From Roboflow.


class _StandardAnnotation(Annotation, forbid_unknown_fields=True, gc=False):
    keypoints: _SkippedArray | None = None
    num_keypoints: Any = None


class _StandardFile(msgspec.Struct, forbid_unknown_fields=True):
    images: list[_StandardImage]
    categories: list[Category]
    annotations: list[_StandardAnnotation]
    info: Any = None
    licenses: Any = None
    type: Any = None
    scene_annotations: _SkippedArray | None = None  # TACO's labels of whole images.
    scene_categories: _SkippedArray | None = None


class _PolygonAnnotation(msgspec.Struct):
    bbox: Box
    segmentation: list[list[float]]


class _AnyFile(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[msgspec.Raw]
    info: Any = None


_KNOWN_IMAGE_KEYS = {*_StandardImage.__struct_fields__, "category_ids"}
_KNOWN_ANNOTATION_KEYS = set(_StandardAnnotation.__struct_fields__)
_ANNOTATION_DECODER = msgspec.json.Decoder(Annotation, strict=False)
_FIELDS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


def decode_file(
    path: Path, table: AnnotationTable, context: ReadContext
) -> tuple[CocoFile, set[str]]:
    """Decode `path`, reporting invalid annotations to `table` and unknown fields to `context`.

    Returns the valid records, and the ids of the images that have an invalid annotation.
    """
    data = read_bytes(path, MAX_TABLE_BYTES).removeprefix(codecs.BOM_UTF8)
    try:
        try:
            file, damaged_image_ids = _decode_bytes(data, path, table, context)
        except msgspec.DecodeError:
            if not _NOT_FINITE.search(data):
                raise
            data = _NOT_FINITE.sub(rb'["\1"]', data)
            file, damaged_image_ids = _decode_bytes(data, path, table, context)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        read_text(path, MAX_TABLE_BYTES)  # Raises a clearer error if the encoding is the cause.
        raise InputError(f"{path}: not COCO JSON: {error}") from None
    # msgspec keeps the last of two equal keys. The slower parser, which refuses them, runs on a
    # small file, and on a large one if a key occurs more often than its records.
    counts = {
        b'"bbox"': len(file.annotations),
        b'"category_id"': len(file.annotations),
        b'"file_name"': len(file.images),
    }
    if len(data) < 2**18 or any(data.count(key) > limit for key, limit in counts.items()):
        read_json(path)
    _check_polygons(data, path)
    for key, value in file.info.items() if isinstance(file.info, dict) else ():
        if re.search("box|coord", key, re.IGNORECASE) and _OTHER_LAYOUT.search(str(value)):
            context.add_unknown_field(path, "info", key, "the boxes")
    return file, damaged_image_ids


def _check_polygons(data: bytes, path: Path) -> None:
    """Compare the first boxes with their polygons, which decoding otherwise skips."""
    start = data.rfind(b"{", 0, max(data.find(b'"segmentation"'), 0))
    values = []
    bounds = []
    for text in re.findall(rb"\{[^{}]*\}", data[start : start + _POLYGON_SAMPLE_BYTES]):
        with suppress(msgspec.DecodeError, ValueError):
            annotation = msgspec.json.decode(text, type=_PolygonAnnotation)
            bounds.append(bound_polygon(list(chain.from_iterable(annotation.segmentation))))
            values.append(annotation.bbox)
    require_xywh_by_polygon(values, bounds, path)


def _decode_bytes(
    data: bytes, path: Path, table: AnnotationTable, context: ReadContext
) -> tuple[CocoFile, set[str]]:
    try:
        file = msgspec.json.decode(data, type=_StandardFile, strict=False)
    except msgspec.ValidationError:
        return _decode_each_record(data, path, table, context)
    return CocoFile(file.images, file.categories, file.annotations, file.info), set()


def _decode_each_record(
    data: bytes, path: Path, table: AnnotationTable, context: ReadContext
) -> tuple[CocoFile, set[str]]:
    file = msgspec.json.decode(data, type=_AnyFile, strict=False)
    sections = _FIELDS_DECODER.decode(data)
    context.check_fields(_iter_extra_fields(data, set(_StandardFile.__struct_fields__)), path, "")
    raw_images = msgspec.json.decode(sections["images"], type=list[msgspec.Raw])
    for image, raw in zip(file.images, raw_images, strict=True):
        context.check_fields(_iter_extra_fields(raw, _KNOWN_IMAGE_KEYS), path, f"image {image.id}")
    names = {category.id: category.name for category in file.categories}
    annotations = []
    damaged_image_ids = set()
    for number, raw in enumerate(file.annotations, 1):
        try:
            annotation = _ANNOTATION_DECODER.decode(raw)
        except msgspec.ValidationError as error:
            fields = msgspec.json.decode(raw)
            fields = fields if isinstance(fields, dict) else {}
            cause = str(error)
            if match := re.search(r'\["(NaN|-?Infinity)"]', str(raw, "utf-8")):
                cause = f"holds {match[1]}, at{cause.rpartition(' at')[2]}"
            table.reject_file(path, cause, fields.get("id", f"number {number}"))
            damaged_image_ids.add(str(fields.get("image_id")))
            continue
        annotations.append(annotation)
        extra_fields = [
            (key, value)
            for key, value in _iter_extra_fields(raw, _KNOWN_ANNOTATION_KEYS)
            # Detectron2's box mode 1 is COCO's own.
            if value != names.get(annotation.category_id) and (key, value) != ("bbox_mode", 1)
        ]
        record = f"number {number}" if annotation.id is None else annotation.id
        context.check_fields(extra_fields, path, f"annotation {record}")
    return CocoFile(file.images, file.categories, annotations, file.info), damaged_image_ids


def _iter_extra_fields(raw: bytes | msgspec.Raw, known_keys: set[str]) -> Iterator[tuple[str, Any]]:
    for key, value in _FIELDS_DECODER.decode(raw).items():
        if key not in known_keys:
            yield key, msgspec.json.decode(value)
