"""Bad labels are all found at once, by file and record; harmless ones are fixed."""

import json

import label_writers
import numpy as np
import pytest
from label_writers import build_voc_xml, write_image, write_text

from yolotf.data import Dataset, Example, load_dataset
from yolotf.data.dataset_loading import InvalidLabelsError
from yolotf.data.formats import text
from yolotf.errors import InputError

VALID_BOX = ("cat", 5, 5, 30, 30)


def report_problems(source, **options):
    with pytest.raises(InvalidLabelsError) as caught:
        load_dataset(source, **options)
    return "\n".join(map(str, caught.value.problems))


def test_all_problems_are_reported_at_once_and_can_be_skipped(tmp_path):
    files = {
        "good": build_voc_xml("good", [VALID_BOX]),
        "inverted": build_voc_xml("inverted", [VALID_BOX, ("cat", 30, 5, 5, 30)]),
        "word": build_voc_xml("word", [("cat", "five", 5, 30, 30)]),
        "nan": build_voc_xml("nan", [("cat", "nan", 5, 30, 30)]),
        "outside": build_voc_xml("outside", [("cat", 100, 5, 130, 30)]),
        "fractions": build_voc_xml("fractions", [("cat", 0.1, 0.1, 0.5, 0.5)]),
        "resized": build_voc_xml("resized", [VALID_BOX], size=(160, 80)),
        "case": build_voc_xml("case", [("Cat", 5, 5, 30, 30)]),
        "broken": "<annotation>",
        **{stem: build_voc_xml(stem, [VALID_BOX]) for stem in ("missing", "cut", "text")},
    }
    for stem, content in files.items():
        write_text(tmp_path / f"{stem}.xml", content)
        write_image(tmp_path / f"{stem}.jpg")
    (tmp_path / "missing.jpg").unlink()
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-500])
    write_text(tmp_path / "text.jpg", "not a picture")

    report = report_problems(tmp_path)
    for expected in (
        "inverted.xml, object 2: the box (30, 5, 5, 30) is inverted",
        "word.xml, object 1: <xmin> 'five' is not a number",
        "nan.xml, object 1: the box (nan, 5, 30, 30) is not finite",
        "outside.xml, object 1: the box (100, 5, 130, 30) lies outside its 80×40 image",
        "fractions.xml, object 1: the box (0.1, 0.1, 0.5, 0.5) is in fractions",
        "resized.xml, image resized.jpg: the stated size 160×80 is not the image's, 80×40",
        "case.xml, object 1: the class 'Cat' differs from 'cat' only in case",
        "broken.xml: broken XML",
        "missing.xml, image missing.jpg: missing image",
        "cut.jpg: unreadable image",
        "text.jpg: unreadable image",
    ):
        assert expected in report
    # An image that has lost all its boxes is not trained on as background.
    kept = load_dataset(tmp_path, skip_bad_labels=True).splits["train"]
    assert [(e.id, len(e.labels)) for e in kept] == [("good", 1), ("inverted", 1)]


def test_harmless_problems_are_fixed_and_listed(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_text(
        tmp_path / "a.xml",
        build_voc_xml("a", [("cat", 9, 9, 9, 9), ("cat", -1, 5, 82, 30)], size=(0, 0)),
    )
    dataset = load_dataset(tmp_path)
    assert dataset.splits["train"][0].boxes.tolist() == [[0, 5, 80, 30]]
    assert [(p.record, p.fixed) for p in dataset.problems] == [
        ("object 1", True),
        ("object 2", True),
    ]


def test_an_unknown_class_is_refused_and_never_becomes_padding(tmp_path):
    label_writers.write_voc_beside_images(tmp_path)
    write_text(tmp_path / "val/d.xml", build_voc_xml("d", [VALID_BOX, ("catt", 5, 5, 30, 30)]))
    expected = (
        "d.xml, object 2: unknown class 'catt': no training image has it; did you mean 'cat'?"
    )
    assert report_problems(tmp_path).endswith(expected)


def test_classes_are_matched_to_a_models_by_name(tmp_path):
    label_writers.write_voc_beside_images(tmp_path)
    dataset = load_dataset(tmp_path, classes=["bird", "Hot Dog", "cat"])
    assert dataset.splits["train"][0].labels.tolist() == [2, 1]
    assert "unknown class 'hot dog': the model does not know it" in report_problems(
        tmp_path, classes=["cat"]
    )


def test_bad_yolo_rows(tmp_path):
    label_writers.write_yolo_manifest(tmp_path)
    write_text(
        tmp_path / "labels/val/d.txt", "2 .5 .5 .1 .1\n\n0 20 20 10 10\n0 .5 .5 .1\n-1 .5 .5 .1 .1"
    )
    write_text(tmp_path / "labels/val/orphan.txt", "0 .5 .5 .1 .1")
    report = report_problems(tmp_path)
    for expected in (
        "d.txt, line 1: unknown class 2",
        "d.txt, line 3: pixel values where fractions",
        "d.txt, line 4: expected `class cx cy w h`",
        "d.txt, line 5: unknown class -1",
        "orphan.txt: missing image",
    ):
        assert expected in report


def test_bad_coco_records(tmp_path):
    label_writers.write_coco_directories(tmp_path)
    file = label_writers.build_coco("train")
    for item, change in zip(
        file["annotations"], [{"bbox": [1, 2]}, {"category_id": 9}, {"image_id": 9}], strict=True
    ):
        item |= change
    write_text(tmp_path / "train/_annotations.coco.json", json.dumps(file))
    report = report_problems(tmp_path)
    assert "annotation 0: Expected `array` of length 4" in report
    assert "annotation 1: unknown class: no category has the id 9" in report
    assert "annotation 2: no image has the id 9" in report


def test_an_image_whose_only_record_is_damaged_is_not_background(tmp_path):
    label_writers.write_coco_directories(tmp_path)
    file = label_writers.build_coco("val")
    file["annotations"][0]["bbox"] = []
    write_text(tmp_path / "val/_annotations.coco.json", json.dumps(file))
    assert load_dataset(tmp_path, skip_bad_labels=True).splits["val"] == []


def test_two_names_of_one_image_must_have_the_same_boxes(tmp_path):
    write_image(tmp_path / "a.jpg")
    rows = "image,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,1,9,9\ngone/a.jpg,cat,2,2,9,9"
    assert "already has other boxes" in report_problems(write_text(tmp_path / "a.csv", rows))


def test_a_png_that_is_damaged_in_the_middle(tmp_path):
    label_writers.write_yolo_manifest(tmp_path)
    data = bytearray((path := tmp_path / "images/val/d.png").read_bytes())
    data[500] ^= 255
    path.write_bytes(data)
    assert "d.png: unreadable image" in report_problems(tmp_path)


def test_a_csv_in_another_encoding_is_refused(tmp_path):
    label_writers.write_csv(tmp_path)
    (tmp_path / "more.csv").write_bytes("image,class,xmin,ymin,xmax,ymax\né.jpg".encode("cp1252"))
    with pytest.raises(InputError, match="not UTF-8"):
        load_dataset(tmp_path)


def test_bad_examples_from_python():
    pixels = np.zeros((40, 80, 3), np.uint8)
    report = report_problems(
        Dataset(["cat"], {"train": [Example(pixels, [VALID_BOX[1:]], [1]), Example(pixels / 255)]})
    )
    assert "splits['train'][0], box 0: unknown class 1" in report
    assert "must be uint8" in report


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image,class,x,y,w,h\n", "no column is named xmin, ymin"),
        ("a.csv", "image,class,xmin,ymin,xmax,ymax".encode("utf-16"), "save it as UTF-8"),
        (
            "a.csv",
            "image;class;xmin;ymin;xmax;ymax\na.jpg;cat;1;2;1,234;9",
            "line 2: xmax '1,234' could be",
        ),
        ("a.csv", "image,class,xmin,ymin,xmax,ymax\na.jpg,cat,1,5,2,30,20", "line 2: has 7 fields"),
        ("a.json", "[1, 2", "not COCO JSON"),
        ("a.yaml", "names: [a, b]\nnc: 3", "says 3 classes, but names 2"),
        ("a.yaml", "names: !!python/object/apply:os.getcwd []", "lists no class"),
        ("a.md", "", "found no labels"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError) as caught:
        load_dataset(tmp_path / name)
    assert name in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("export", "name"),
    [
        (label_writers.write_coco_directories, "val/_annotations.coco.json"),
        (label_writers.write_yolo_manifest, "data.yaml"),
        (label_writers.write_darknet, "obj.data"),
    ],
)
def test_an_export_that_left_an_empty_file_is_refused(export, name, tmp_path):
    export(tmp_path)
    write_text(tmp_path / name, "")
    with pytest.raises(InputError, match=name):
        load_dataset(tmp_path)


def test_an_xml_bomb_is_refused(tmp_path):
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10))
    write_text(
        tmp_path / "a.xml",
        f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><annotation>&e10;</annotation>',
    )
    assert "broken XML" in report_problems(tmp_path)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(text.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 2048 MiB"):
        load_dataset(tmp_path / "a.json")
