"""Every format loads as the same `Dataset`."""

import json
from pathlib import Path

import label_writers
import numpy as np
import pytest

from yolotf.data import Dataset, Example, load_dataset
from yolotf.data.records import count_boxes_by_class


def list_contents(dataset):
    return {
        split: {
            Path(e.image).stem: [
                (dataset.classes[c], *box)
                for c, box in zip(e.labels, e.boxes.round(3).tolist(), strict=True)
            ]
            for e in examples
        }
        for split, examples in dataset.splits.items()
    }


EXPECTED = {
    s: {k: label_writers.name_classes(rows) for k, rows in images.items()}
    for s, images in label_writers.LABELS.items()
}
for_each_export = pytest.mark.parametrize("export", label_writers.EXPORTS, ids=lambda f: f.__name__)


@for_each_export
def test_export_is_read_and_not_modified(export, tmp_path):
    export(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    dataset = load_dataset(tmp_path)
    assert list_contents(dataset) == EXPECTED
    assert dataset.problems == []
    assert {e.size for e in dataset.splits["train"]} == {(40, 80)}
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@for_each_export
def test_export_is_read_from_the_working_directory(export, tmp_path, monkeypatch):
    export(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert list_contents(load_dataset(".")) == EXPECTED


@for_each_export
def test_export_with_bom_and_blank_lines(export, tmp_path):
    export(tmp_path)
    for path in tmp_path.rglob("*"):
        if path.is_file() and path.suffix.lower() not in (".jpg", ".png"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert list_contents(load_dataset(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "My labels\n\nFile Name;Label;X Min;Y Min;X Max;Y Max\n;;;;;\na.jpg;cat;1,5;2;30;20\n",
        'class\timage\tleft\ttop\twidth\theight\n"cat"\ta.jpg\t1.5\t2\t28.5\t18\n',
        "image, class, x_center, y_center, w, h\na.jpg, cat, 15.75, 11, 28.5, 18\n",
    ],
)
def test_csv_as_spreadsheets_save_it(text, tmp_path):
    label_writers.write_image(tmp_path / "a.jpg")
    dataset = load_dataset(label_writers.write_text(tmp_path / "labels.csv", text))
    assert list_contents(dataset) == {"train": {"a": [("cat", 1.5, 2, 30, 20)]}}


def test_whitespace_in_a_class_name_is_normalised(tmp_path):
    label_writers.write_voc_beside_images(tmp_path)
    path = tmp_path / "train/a 1.xml"
    label_writers.write_text(path, path.read_text().replace("hot dog", "hot\N{NO-BREAK SPACE}dog "))
    assert list_contents(load_dataset(tmp_path)) == EXPECTED


def test_a_polygon_becomes_its_box(tmp_path):
    label_writers.write_image(tmp_path / "a.jpg")
    label_writers.write_text(tmp_path / "a.txt", "3 0.1 0.5 0.5 0.25 0.75 1.0\n")
    assert list_contents(load_dataset(tmp_path)) == {"train": {"a": [("3", 8, 10, 60, 40)]}}


def test_a_data_set_from_python():
    pixels = np.zeros((40, 80, 3), np.uint8)
    dataset = Dataset(["cat"], {"train": [Example(pixels, [(1, 2, 30, 41)], [0]), Example(pixels)]})
    first, second = load_dataset(dataset).splits["train"]
    assert (first.boxes.tolist(), first.size, second.boxes.shape) == (
        [[1, 2, 30, 40]],
        (40, 80),
        (0, 4),
    )


def test_held_out_images_are_deterministic_and_have_no_copy_in_training(tmp_path):
    for i in range(40):
        label_writers.write_image(tmp_path / f"{i}.jpg")
        (tmp_path / f"copy of {i}.jpg").write_bytes((tmp_path / f"{i}.jpg").read_bytes())
        for stem in str(i), f"copy of {i}":
            label_writers.write_text(tmp_path / f"{stem}.txt", "0 0.5 0.5 0.2 0.2")
    dataset = load_dataset(tmp_path, hold_out=True)
    train, val = ({Path(e.image).read_bytes() for e in dataset.splits[s]} for s in ("train", "val"))
    assert (len(train), len(val), len(train & val)) == (34, 6, 0)
    assert dataset.notes == ["no validation split: 12 training images are held out"]
    assert (
        list_contents(load_dataset(tmp_path, ["val"], hold_out=True))["val"]
        == list_contents(dataset)["val"]
    )


@pytest.mark.parametrize(
    "export",
    ["pascalvoc_format", "cvat_voc_export", "coco_format_v1", "coco_format_v2", "yolo_format"],
)
def test_five_exports_of_the_same_boxes(export, test_data):
    root = test_data / "formats/voc100_multiformat"
    expected = json.loads((root / "expected.json").read_text())
    stated = load_dataset(root / "pascalvoc_format", open_images=False).splits["train"]
    sizes = {Path(e.image).stem: e.size for e in stated}
    dataset = load_dataset(root / export, open_images=False)
    assert sum(len(e.labels) for e in dataset.splits["train"]) == 273
    for example in dataset.splits["train"]:
        stem = Path(example.image).stem
        # With no image to measure, YOLO's boxes are still fractions.
        boxes = example.boxes * (1 if example.size else sizes[stem][::-1] * 2)
        actual = sorted(
            zip([dataset.classes[c] for c in example.labels], boxes.round(2).tolist(), strict=True)
        )
        assert actual == sorted((item["name"], item["xyxy"]) for item in expected[stem])
        if export == "pascalvoc_format":
            assert example.difficult.tolist() == [item["difficult"] for item in expected[stem]]


def test_held_out_images_stay_when_one_is_added(tmp_path):
    def list_held_out(count):
        for i in range(count):
            label_writers.write_image(tmp_path / f"{99 - i}.jpg")
            label_writers.write_text(tmp_path / f"{99 - i}.txt", "0 0.5 0.5 0.2 0.2")
        return set(list_contents(load_dataset(tmp_path, hold_out=True))["val"])

    assert len(list_held_out(60) - list_held_out(61)) <= 1


@pytest.mark.parametrize(("val", "sizes"), [("images/val", [3, 1]), ("images", [3, 1])])
def test_validation_images_are_not_trained_on(val, sizes, tmp_path):
    label_writers.write_yolo_manifest(tmp_path)
    label_writers.write_text(
        tmp_path / "data.yaml", f"train: images\nval: {val}\nnames: [cat, hot dog]"
    )
    train, val = list_contents(load_dataset(tmp_path, hold_out=True)).values()
    assert ([len(train), len(val)], set(train) & set(val)) == (sizes, set())


def test_unrelated_files_do_not_hide_the_labels(tmp_path):
    label_writers.write_yolo_directories(tmp_path)
    label_writers.write_text(tmp_path / "runs/train/history.csv", "epoch,step,loss\n1,2,3")
    label_writers.write_text(tmp_path / "project.xml", "<project/>")
    assert list_contents(load_dataset(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    ("labels", "images"),
    [("annotations/instances_default.json", "images/default"), ("labels.json", "data")],
)
def test_other_coco_layouts(labels, images, tmp_path):
    label_writers.write_text(tmp_path / labels, json.dumps(label_writers.build_coco("val")))
    label_writers.write_image(tmp_path / images / "d.jpg")
    assert list_contents(load_dataset(tmp_path)) == {"train": EXPECTED["val"]}


def test_raccoon_reads_the_same_from_csv_and_xml(test_data):
    root = test_data / "datasets/raccoon"
    assert list_contents(load_dataset(root / "raccoon_labels.csv")) == list_contents(
        load_dataset(root / "annotations")
    )


@pytest.mark.parametrize(
    ("path", "images", "boxes"),
    [
        ("datasets/bccd", [205, 87, 72], 4155 + 372 + 361 - 2),
        ("datasets/raccoon", [160, 40], 217),
        ("datasets/chess", [50, 29], 917),
        ("formats/datumaro/coco_instances", [1, 1], 3),
        ("formats/datumaro/darknet_obj_data", [1], 2),
        ("formats/datumaro/roboflow_coco", [2, 1], 4),
        ("formats/datumaro/roboflow_voc", [2, 1], 4),
        ("formats/datumaro/roboflow_yolo", [2, 1], 4),
        ("formats/datumaro/voc_no_size", [5], 4),
        ("formats/datumaro/voc_part", [1, 0], 2),
        ("formats/roboflow/chess", [11], 180),
        ("formats/roboflow/mosquitos.csv", [4], 4),
        ("formats/roboflow/sharks-tiny-coco", [7, 2, 1], 60),
        ("formats/roboflow/sharks-tiny-yolov9", [7, 2, 1], 60),
        ("formats/coco_string_ids", [1], 14),
        ("formats/voc2012_float", [2], 3),
        ("formats/voc2012_original_parts", [7], 10),
        ("formats/yolo_empty_and_polygon", [3], 8),
    ],
)
def test_real_exports(path, images, boxes, test_data):
    dataset = load_dataset(test_data / path, skip_bad_labels=True, open_images="if any")
    splits = dataset.splits.values()
    assert [len(examples) for examples in splits] == images
    assert (
        sum(sum(count_boxes_by_class(examples, dataset.classes).values()) for examples in splits)
        == boxes
    )
