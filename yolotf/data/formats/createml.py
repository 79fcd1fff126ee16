"""Apple's CreateML JSON: a list of images, with each box's centre and size in pixels."""

from pathlib import Path

from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.box_layouts import CXCYWH
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.fields import BoxAttributes, Schema
from yolotf.data.formats.geometry import convert_cxcywh
from yolotf.data.formats.sniffing import FileSample
from yolotf.data.formats.text import read_json


class _Coordinates(Schema):
    is_geometry = True

    x: float
    y: float
    width: float
    height: float


class _Annotation(Schema):
    label: str
    coordinates: _Coordinates
    confidence: float | None = None


class _Image(Schema):  # Apple's own pages spell both keys in two ways.
    image: str = ""
    imagefilename: str = ""
    annotations: list[_Annotation] | None = None
    annotation: list[_Annotation] | None = None


def detect(sample: FileSample) -> bool:
    """Whether the file is a JSON list of images with CreateML's keys."""
    return any(
        sample.has_keys(*keys, bracket="[")
        for keys in (("coordinates", "label"), ("image", "annotations"))
    )


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return the table of one file."""
    table = AnnotationTable(context.get_split(path), "annotation", box_layout=CXCYWH)
    for image in context.convert(read_json(path), list[_Image], path):
        name = image.image or image.imagefilename
        if image.annotations is None and image.annotation is None:
            table.diagnostics.unannotated_images.append(name)
            continue
        image_index = context.add_image(table, name, path)
        for number, item in enumerate((image.annotations or []) + (image.annotation or []), 1):
            box = item.coordinates
            corners = convert_cxcywh(box.x, box.y, box.width, box.height)
            attributes = BoxAttributes(score=item.confidence)
            table.add_box(image_index, f"{number} of {name}", item.label, corners, attributes)
    return [table]
