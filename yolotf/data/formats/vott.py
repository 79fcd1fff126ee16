"""Microsoft VoTT: the export of a project, or the file that it saves for each asset."""

# ruff: noqa: RUF012  (msgspec copies an empty default for each instance.)

from pathlib import Path

from yolotf.data.formats.annotation_table import AnnotationTable
from yolotf.data.formats.context import ReadContext
from yolotf.data.formats.fields import Schema
from yolotf.data.formats.geometry import convert_xywh
from yolotf.data.formats.sniffing import FileSample
from yolotf.data.formats.text import read_json


class _BoundingBox(Schema):
    is_geometry = True

    left: float
    top: float
    width: float
    height: float


class _Region(Schema, rename="camel"):
    unused_fields = ("points",)

    tags: list[str]
    bounding_box: _BoundingBox


class _Size(Schema):
    width: float | None = None
    height: float | None = None


class _Asset(Schema):
    unused_fields = ("predicted",)  # Whether a model suggested regions before they were reviewed.

    name: str | None = None
    path: str | None = None
    size: _Size | None = None


class _AssetFile(Schema):
    asset: _Asset | None = None
    regions: list[_Region] = []


class _Project(_AssetFile):
    unused_fields = ("name", "tags", "activeLearningSettings", "videoSettings", "exportFormat")

    assets: dict[str, _AssetFile] = {}


def detect(sample: FileSample) -> bool:
    """Whether the file is a JSON object with the keys `asset` and `regions`."""
    return sample.has_keys("asset", "regions", bracket="{")


def read(path: Path, context: ReadContext) -> list[AnnotationTable]:
    """Return the table of one file. VoTT cannot mark an image as background."""
    project = context.convert(read_json(path), _Project, path)
    table = AnnotationTable(context.get_split(path), "region")
    for item in project, *project.assets.values():
        if item.asset is None:
            continue
        name = item.asset.name or item.asset.path or ""
        if not item.regions:
            table.diagnostics.unannotated_images.append(name)
            continue
        size = item.asset.size or _Size()
        image_index = context.add_image(table, name, path, (size.height or 0, size.width or 0))
        for number, region in enumerate(item.regions, 1):
            box = region.bounding_box
            corners = convert_xywh(box.left, box.top, box.width, box.height)
            for tag in region.tags or [""]:
                table.add_box(image_index, f"{number} of {name}", tag, corners)
    return [table]
