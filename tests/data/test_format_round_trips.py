"""Generated boxes, written as each tool writes them, are read back."""

import csv
import io
import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_writers import write_image, write_text

from yolotf.data import load_dataset

WIDTH = 200
HEIGHT = 120
WRITERS = []
register_writer = WRITERS.append


def format_csv(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


@register_writer
def build_labelme(boxes, _):
    shapes = [
        {"label": n, "points": [[x + w, y], [x, y + h]], "shape_type": "rectangle"}
        for n, x, y, w, h in boxes
    ]
    return {"a.json": {"shapes": shapes, "imagePath": "..\\old\\a.jpg", "imageData": None}}


@register_writer
def build_x_anylabeling(boxes, _):
    shapes = [
        {
            "label": n,
            "points": [[x, y], [x + w, y], [x + w, y + h], [x, y + h]],
            "shape_type": "rotation",
        }
        for n, x, y, w, h in boxes
    ]
    return {
        "a.json": {
            "shapes": shapes,
            "imagePath": "a.jpg",
            "imageHeight": HEIGHT,
            "imageWidth": WIDTH,
        }
    }


@register_writer
def build_cvat(boxes, _):
    shapes = "".join(  # A rotation by 90° swaps the sides.
        f'<box label={quoteattr(n)} xtl="{x + (w - h) / 2}" ytl="{y + (h - w) / 2}" '
        f'xbr="{x + (w + h) / 2}" ybr="{y + (w + h) / 2}" rotation="90"/>\n'
        for n, x, y, w, h in boxes
    )
    image = f'<image name="a.jpg" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    return {"annotations.xml": f"<annotations>{image}</annotations>"}


def convert_to_percent(boxes):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return [
        size
        | {
            "x": 100 * (x + w) / WIDTH,
            "y": 100 * y / HEIGHT,
            "rotation": 90,
            "rectanglelabels": [n],
        }
        | {"width": 100 * h / WIDTH, "height": 100 * w / HEIGHT}
        for n, x, y, w, h in boxes
    ]


@register_writer
def build_label_studio(boxes, _):
    result = [shape | {"value": shape} for shape in convert_to_percent(boxes)]
    data = {"image": "/data/upload/3/0a1b2c3d-a.jpg"}
    return {"project.json": [{"data": data, "annotations": [{"result": result}]}]}


@register_writer
def build_label_studio_min(boxes, _):
    return {
        "project.json": [
            {"image": "/data/local-files/?d=set/a.jpg", "label": convert_to_percent(boxes)}
        ]
    }


@register_writer
def build_createml(boxes, _):
    items = [
        {"label": n, "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}
        for n, x, y, w, h in boxes
    ]
    return {"a.json": [{"image": "a.jpg", "annotations": items}]}


def build_via_regions(boxes):
    return [
        {"shape_attributes": {"name": "rect", "x": x, "y": y, "width": w, "height": h}}
        | {"region_attributes": {"animal": {n: True}}}
        for n, x, y, w, h in boxes
    ]


@register_writer
def build_via_project(boxes, _):
    image = {"filename": "a.jpg", "regions": build_via_regions(boxes)}
    return {"via.json": {"_via_settings": {}, "_via_img_metadata": {"a.jpg99": image}}}


@register_writer
def build_via_csv(boxes, separator):
    rows = [["a.jpg", *map(json.dumps, region.values())] for region in build_via_regions(boxes)]
    header = ["#filename", "region_shape_attributes", "region_attributes"]
    return {"via.csv": format_csv([header, *rows], separator)}


@register_writer
def build_vott(boxes, _):
    regions = [
        {"tags": [n], "boundingBox": {"left": x, "top": y, "width": w, "height": h}}
        for n, x, y, w, h in boxes
    ]
    return {"0a1b-asset.json": {"asset": {"name": "a.jpg"}, "regions": regions}}


@register_writer
def build_datumaro(boxes, _):
    names = sorted({box[0] for box in boxes})
    shapes = [{"type": "bbox", "label_id": names.index(n), "bbox": box} for n, *box in boxes]
    categories = {"label": {"labels": [{"name": name} for name in names]}}
    return {
        "annotations/default.json": {
            "categories": categories,
            "items": [{"id": "a", "annotations": shapes}],
        }
    }


@register_writer
def build_kitti(boxes, _):
    rows = [f"{n} 0 0 0 {x} {y} {x + w} {y + h} 0 0 0 0 0 0 0" for n, x, y, w, h in boxes]
    return {"labels/a.txt": "\n".join([*rows, "DontCare -1 -1 -10 1 1 9 9 -1 -1 -1 -9 -9 -9 -9"])}


@register_writer
def build_visdrone(boxes, _):
    rows = [f"{x},{y},{w},{h},1,{NAMES[n]},0,0," for n, x, y, w, h in boxes]
    return {"annotations/a.txt": "\n".join(["1,1,9,9,0,0,0,0", *rows])}


@register_writer
def build_open_images(boxes, separator):
    rows = [
        ["a", f"/m/{NAMES[n]}", x / WIDTH, (x + w) / WIDTH, y / HEIGHT, (y + h) / HEIGHT]
        for n, x, y, w, h in boxes
    ]
    header = ["ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax"]
    return {
        "boxes.csv": format_csv([header, *rows], separator),
        "class-descriptions.csv": format_csv([(f"/m/{i}", n) for n, i in NAMES.items()], separator),
    }


@register_writer
def build_retinanet(boxes, separator):
    return {
        "all.csv": format_csv(
            [["a.jpg", x, y, x + w, y + h, n] for n, x, y, w, h in boxes], separator
        )
    }


@register_writer
def build_hugging_face(boxes, _):
    objects = {"bbox": [box for _, *box in boxes], "categories": [box[0] for box in boxes]}
    return {"metadata.jsonl": json.dumps({"file_name": "a.jpg", "objects": objects}) + "\n"}


@register_writer
def build_ultralytics(boxes, _):
    rows = [
        [list(NAMES).index(n), (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT]
        for n, x, y, w, h in boxes
    ]
    header = {"type": "dataset", "class_names": dict(enumerate(NAMES))}
    image = {"type": "image", "file": "a.jpg", "annotations": {"boxes": rows}}
    return {"set.ndjson": f"{json.dumps(header)}\n{json.dumps(image)}"}


NAMES = {"pedestrian": 1, "car": 4, "awning-tricycle": 8}  # With VisDrone's numbers.
BOXES = st.tuples(
    st.sampled_from(list(NAMES)), *(st.integers(*r) for r in ((0, 99), (0, 59), (2, 100), (2, 60)))
)


@pytest.mark.parametrize("tool", WRITERS, ids=lambda f: f.__name__)
@settings(max_examples=20)
@given(st.lists(BOXES, min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_boxes_are_read_back(tool, boxes, separator, on_windows):
    with tempfile.TemporaryDirectory() as directory:
        write_image(Path(directory, "a.jpg"), (WIDTH, HEIGHT))
        for name, content in tool(boxes, separator).items():
            text = content if isinstance(content, str) else json.dumps(content, indent=1)
            write_text(
                Path(directory, name), "\ufeff" + text.replace("\n", "\r\n") if on_windows else text
            )
        dataset = load_dataset(directory)
    (example,) = dataset.splits["train"]
    boxes = list(dict.fromkeys(boxes))  # A repeated box is read once.
    assert [dataset.classes[c] for c in example.labels] == [box[0] for box in boxes]
    expected = [(x, y, x + w, y + h) for _, x, y, w, h in boxes]
    np.testing.assert_allclose(example.boxes, expected, atol=1e-6)
    assert not dataset.left_out
