"""The label formats: how each is named, detected and read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from yolotf.data.formats import (
    box_list,
    coco,
    createml,
    csv_boxes,
    cvat,
    datumaro,
    hugging_face,
    label_studio,
    labelme,
    ndjson,
    open_images,
    via,
    voc,
    vott,
    yolo,
)
from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.sniffing import MANIFEST_SUFFIXES, FileSample
from yolotf.errors import InputError

FileReader = Callable[[Path, ReadContext], list[AnnotationTable]]
Reader = Callable[[list[Path], ReadContext], list[AnnotationTable]]


class LabelFormat(NamedTuple):
    """One entry of `FORMATS`."""

    name: str  # The value of `--format`.
    title: str  # What messages call it.
    detect: Callable[[FileSample], bool]
    read: Reader  # Given all files in which the format was detected, which may be none.
    variants: tuple[str, ...] = ()  # Values of `--format` that also choose between two readings.
    suffixes: tuple[str, ...] = ()  # Its reader explains what is wrong with such a damaged file.


def _read_separately(
    read_file: FileReader, paths: list[Path], context: ReadContext
) -> list[AnnotationTable]:
    """Read each file, and concatenate the files of a directory that label one image each."""
    tables: dict[object, AnnotationTable] = {}
    for path in paths:
        for table in read_file(path, context):
            key: object = path.parent, table.split, id(table.classes)
            if len(table.images) > 1 or table.split.text == path.stem or path == context.root:
                key = id(table)
                table.source_files.insert(0, path)
            elif not table.images:
                table.source_files.append(path)
            if tables.setdefault(key, table) is not table:
                tables[key].extend(table)
    return list(tables.values())


def _for_each_file(read_file: FileReader) -> Reader:
    return partial(_read_separately, read_file)


def _read_voc(paths: list[Path], context: ReadContext) -> list[AnnotationTable]:
    return voc.read_devkit(context) or _read_separately(voc.read, paths, context)


# A file has the first format that detects it. Where formats agree on an image, the first is used.
FORMATS = (
    LabelFormat("coco", "COCO JSON", coco.detect, coco.read_files, coco.VARIANTS, (".json",)),
    LabelFormat("datumaro", "Datumaro JSON", datumaro.detect, _for_each_file(datumaro.read)),
    LabelFormat("cvat", "CVAT XML", cvat.detect, _for_each_file(cvat.read)),
    LabelFormat("ndjson", "Ultralytics NDJSON", ndjson.detect, _for_each_file(ndjson.read)),
    LabelFormat(
        "open-images", "Open Images CSV", open_images.detect, _for_each_file(open_images.read)
    ),
    LabelFormat("via", "VIA file", via.detect, _for_each_file(via.read)),
    LabelFormat("list", "list file", box_list.detect, _for_each_file(box_list.read)),
    LabelFormat(
        "csv", "CSV", csv_boxes.detect, _for_each_file(csv_boxes.read), (), (".csv", ".tsv")
    ),
    LabelFormat("voc", "PASCAL VOC XML", voc.detect, _read_voc, (), (".xml",)),
    LabelFormat(
        "label-studio", "Label Studio JSON", label_studio.detect, _for_each_file(label_studio.read)
    ),
    LabelFormat("labelme", "LabelMe JSON", labelme.detect, _for_each_file(labelme.read)),
    LabelFormat("createml", "CreateML JSON", createml.detect, _for_each_file(createml.read)),
    LabelFormat("vott", "VoTT JSON", vott.detect, _for_each_file(vott.read)),
    LabelFormat(
        "huggingface",
        "Hugging Face JSON Lines",
        hugging_face.detect,
        _for_each_file(hugging_face.read),
    ),
    LabelFormat(
        "yolo", "YOLO text", yolo.detect, yolo.read_files, yolo.VARIANTS, MANIFEST_SUFFIXES
    ),
)
FORMAT_NAMES = tuple(sorted(name for item in FORMATS for name in (item.name, *item.variants)))


def get_format(name: str) -> LabelFormat:
    """Return the format that one of `FORMAT_NAMES` selects."""
    for label_format in FORMATS:
        if name in (label_format.name, *label_format.variants):
            return label_format
    raise InputError(f"unknown format {name!r}: expected one of {', '.join(FORMAT_NAMES)}")
