"""Building a small source of labels from a dict, and comparing what is read from it."""

import functools
import io
import json
from pathlib import Path

from PIL import Image

CAT = ("cat", 10, 20, 50, 60)
DOG = ("dog", 60, 5, 90, 30)
CAT_ROW = "0 0.3 0.5 0.4 0.5"  # CAT as a YOLO row, in a 100×80 image.
DOG_ROW = "1 0.75 0.21875 0.3 0.3125"
CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax"


@functools.cache
def encode_image(size=(100, 80), orientation=1):
    exif = Image.Exif()
    exif[0x112] = orientation
    buffer = io.BytesIO()
    Image.new("RGB", size).save(buffer, "JPEG", exif=exif)
    return buffer.getvalue()


def write_source(root, images, files):
    """Write a 100×80 image for each name in the string `images`, and `files` as text or JSON."""
    for name, content in (dict.fromkeys(images.split(), encode_image()) | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        (root / name).write_bytes(content)
    return root


def list_objects(dataset):
    """Return {"split/image name": sorted (class, x1, y1, x2, y2)}. Ignore regions have no class."""
    return {
        f"{split}/{Path(example.image).name}": sorted(
            (name, *box)
            for names, boxes in (
                ([dataset.classes[label] for label in example.labels], example.boxes),
                ([""] * len(example.ignore_boxes), example.ignore_boxes),
            )
            for name, box in zip(names, boxes.round(2).tolist(), strict=True)
        )
        for split, examples in dataset.splits.items()
        for example in examples
    }


def build_csv(*rows, extra_columns=""):
    return "\n".join([CSV_HEADER + extra_columns, *(",".join(map(str, row)) for row in rows)])


def build_coco(image="a.jpg", image_fields=(), categories=None, **annotation_fields):
    """Return a COCO file with CAT in one image."""
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 20, 40, 40]}
    return {
        "images": [{"id": 1, "file_name": image, **dict(image_fields)}],
        "categories": categories or [{"id": 1, "name": "cat"}],
        "annotations": [annotation | annotation_fields],
    }


def build_voc(object_xml="", root_xml=""):
    """Return a VOC file with CAT."""
    box = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>"
    return f"<annotation>{root_xml}<object><name>cat</name>{box}{object_xml}</object></annotation>"
