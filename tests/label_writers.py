"""One small data set, written as each labelling tool would export it."""

import json

import numpy as np
from PIL import Image

from yolotf.data.shapes import generate_shapes

CLASSES = ["cat", "hot dog"]
WIDTH = 80
HEIGHT = 40
# By split and image: (class, x1, y1, x2, y2). One image is background, and one name is not ASCII.
LABELS = {
    "train": {"a 1": [(0, 8, 4, 40, 30), (1, 50, 10, 70, 20)], "é猫": [(1, 0, 0, 80, 40)], "c": []},
    "val": {"d": [(0, 20, 10, 30, 35)]},
}


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_image(path, size=(WIDTH, HEIGHT)):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(path.name.encode()))
    Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)


def list_images():
    return [(split, stem, rows) for split in LABELS for stem, rows in LABELS[split].items()]


def build_voc_xml(stem, objects, size=(WIDTH, HEIGHT), extra=""):
    items = "".join(
        f"<object><name>{name}</name>{extra}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in objects
    )
    size_xml = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{stem}.jpg</filename>{size_xml}\n{items}</annotation>\n"


def name_classes(rows):
    return [(CLASSES[label], *box) for label, *box in rows]


def format_yolo_rows(rows):
    lines = []
    for label, x1, y1, x2, y2 in rows:
        box = np.divide([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], (WIDTH, HEIGHT) * 2)
        lines.append(" ".join(map(str, [label, *box])))
    return "\n".join(lines)


def format_corner_rows(rows):
    return [f"{x1},{y1},{x2},{y2},{c}" for c, x1, y1, x2, y2 in rows]


def build_coco(split):
    # The splits number their categories differently: only the names say which is which.
    ids = [7, 0] if split == "train" else [0, 7]
    rows = [(i, row) for i, rows in enumerate(LABELS[split].values()) for row in rows]
    return {
        "images": [
            {"id": i, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for i, stem in enumerate(LABELS[split])
        ],
        "categories": sorted(
            ({"id": i, "name": n} for i, n in zip(ids, CLASSES, strict=True)), key=str
        ),
        "annotations": [
            {"id": n, "image_id": i, "category_id": ids[c], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for n, (i, (c, x1, y1, x2, y2)) in enumerate(rows)
        ],
    }


def write_voc_devkit(root):
    year = root / "VOCdevkit" / "VOC2007"
    for _, stem, rows in list_images():
        write_image(year / "JPEGImages" / f"{stem}.jpg")
        write_text(year / "Annotations" / f"{stem}.xml", build_voc_xml(stem, name_classes(rows)))
    write_text(
        year / "ImageSets/Main/trainval.txt", "\n".join(stem for _, stem, _ in list_images())
    )
    write_text(year / "ImageSets/Main/val.txt", "\n".join(LABELS["val"]))
    write_text(year / "ImageSets/Main/cat_val.txt", "d 1")


def write_voc_beside_images(root):
    for split, stem, rows in list_images():
        write_image(root / split / f"{stem}.JPG")
        write_text(root / split / f"{stem}.xml", build_voc_xml("renamed since", name_classes(rows)))


def write_coco_official(root):
    for split, stem, _ in list_images():
        write_image(root / f"{split}2017" / f"{stem}.jpg")
        write_text(root / f"annotations/instances_{split}2017.json", json.dumps(build_coco(split)))
        write_text(root / f"annotations/captions_{split}2017.json", '{"annotations": []}')


def write_coco_directories(root):
    for split, stem, _ in list_images():
        write_image(root / split / f"{stem}.jpg")
        write_text(root / split / "_annotations.coco.json", json.dumps(build_coco(split)))


def write_yolo_directories(root):
    write_text(root / "classes.txt", "\n".join(CLASSES))
    for split, stem, rows in list_images():
        write_image(root / "images" / split / f"{stem}.png")
        if rows:
            write_text(root / "labels" / split / f"{stem}.txt", format_yolo_rows(rows))


def write_yolo_manifest(root):
    write_yolo_directories(root)
    (root / "classes.txt").unlink()
    text = "path: /gone\ntrain: C:\\images\\train\nval: images/valid\nnames: {0: cat, 1: hot dog}"
    write_text(root / "data.yaml", text)


def write_darknet(root):
    write_text(root / "obj.names", "\n".join(CLASSES))
    write_text(
        root / "obj.data",
        "classes= 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names",
    )
    for split, stem, rows in list_images():
        write_image(root / "obj" / f"{stem}.jpg")
        write_text(root / "obj" / f"{stem}.txt", format_yolo_rows(rows))
        listing = root / ("train.txt" if split == "train" else "test.txt")
        write_text(listing, "\n".join(f"data/obj/{name}.jpg" for name in LABELS[split]))


def write_csv(root):
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax,split"]
    for split, stem, rows in list_images():
        write_image(root / "images" / f"{stem}.jpg")
        for row in name_classes(rows) or [[""] * 5]:
            lines.append(",".join(map(str, [f"{stem}.jpg", WIDTH, HEIGHT, *row, split])))
    write_text(root / "labels.csv", "\n".join(lines) + "\n")


def write_box_lists(root):
    write_text(root / "my_classes.txt", "\n".join(CLASSES))
    for split, stem, _ in list_images():
        write_image(root / "images" / f"{stem}.jpg")
        lines = [
            " ".join([f"/home/me/images/{s}.jpg", *format_corner_rows(r)])
            for s, r in LABELS[split].items()
        ]
        write_text(root / f"{split}.txt", "\n".join(lines))


def write_image_lists(root):
    write_text(root / "classes.txt", "\n".join(CLASSES))
    for split, stem, rows in list_images():
        write_image(root / "images" / f"{stem}.jpg")
        write_text(root / "annotations" / f"{stem}.txt", "\n".join(format_corner_rows(rows)))
        write_text(root / f"{split}.txt", "\n".join(f"{name}.jpg" for name in LABELS[split]))


def write_shapes_as_voc(root, counts=(200, 24, 24)):
    dataset = generate_shapes(*counts)
    for split, examples in dataset.splits.items():
        for i, example in enumerate(examples):
            objects = [
                (dataset.classes[c], *b) for c, b in zip(example.labels, example.boxes, strict=True)
            ]
            write_text(
                root / split / f"{i}.xml", build_voc_xml(i, objects, example.image.shape[1::-1])
            )
            Image.fromarray(example.image).save(root / split / f"{i}.png")


EXPORTS = [
    write_voc_devkit,
    write_voc_beside_images,
    write_coco_official,
    write_coco_directories,
    write_yolo_directories,
    write_yolo_manifest,
    write_darknet,
    write_csv,
    write_box_lists,
    write_image_lists,
]
