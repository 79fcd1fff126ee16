"""Finding the labels in exports as tools write them, and in layouts that are easily misread."""

import json
import shutil
from pathlib import Path

import label_writers
import numpy as np
import pytest
from label_sources import list_objects
from label_writers import build_voc_xml, write_image, write_text

from yolotf.data import load_dataset
from yolotf.data.images import read_image
from yolotf.data.records import describe_dataset
from yolotf.errors import InputError

CASES = Path(__file__).parents[1] / "fixtures/cases"
for_each_export = pytest.mark.parametrize(
    "case", sorted((CASES / "labels").iterdir()), ids=lambda p: p.name
)
BOX = ("cat", 10, 20, 50, 60)
ROW = "0 0.5 0.5 0.5 0.5"


def list_boxes(dataset):
    return sorted(
        (Path(e.image).name, dataset.classes[c], *box)
        for examples in dataset.splits.values()
        for e in examples
        for c, box in zip(e.labels, e.boxes.round(2).tolist(), strict=True)
    )


def assert_expected_boxes(dataset, case):
    actual, expected = (
        list_boxes(dataset),
        sorted(json.loads((case / "expected.json").read_text())["boxes"]),
    )
    assert [list(row[:2]) for row in actual] == [row[:2] for row in expected]
    np.testing.assert_allclose(
        [row[2:] for row in actual], [row[2:] for row in expected], atol=0.02
    )


@for_each_export
def test_export_is_read(case):
    dataset = load_dataset(case / "data")
    assert_expected_boxes(dataset, case)
    assert not [
        path for path in dataset.left_out if not path.endswith(("notes.json", "default.txt"))
    ]
    assert describe_dataset(dataset)[0].startswith("read: ")


@for_each_export
def test_export_is_read_from_a_zip(case, tmp_path):
    archive = shutil.make_archive(tmp_path / "export", "zip", case, "data")
    assert_expected_boxes(load_dataset(archive), case)


@for_each_export
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_export_with_windows_encoding(case, encoding, tmp_path):
    shutil.copytree(case / "data", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.*"):
        if path.suffix in (".json", ".jsonl", ".ndjson", ".csv", ".txt", ".xml", ".yaml"):
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    if encoding == "utf-16" and case.name != "cvat_voc_rotated":  # XML may be so.
        with pytest.raises(InputError, match=r"UTF-8|encoding"):
            load_dataset(tmp_path)
    else:
        assert_expected_boxes(load_dataset(tmp_path), case)


def test_thermal_objects_keep_their_contrast():
    for example in load_dataset(CASES / "labels/thermal_16bit/data").splits["train"]:
        pixels = read_image(example.image)[0]
        for x1, y1, x2, y2 in example.boxes.astype(int):
            assert abs(np.median(pixels[y1:y2, x1:x2]) - np.median(pixels)) >= 30


def load_case(name, **options):
    return load_dataset(CASES / "misread" / name, **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("csv-w-h-and-width", [("a.jpg", "cat", 35, 30, 55, 50), ("b.jpg", "cat", 55, 30, 65, 40)]),
        ("list-named-labels/labels.txt", [("a.jpg", "0", *BOX[1:]), ("b.jpg", "1", *BOX[1:])]),
        ("yolo-keypoints", [("a.jpg", "0", 60, 48, 80, 64)]),
        ("unzipped-nested-pose", [("a.jpg", "cat", 60, 48, 80, 64)]),
        ("same-names-csv-split", [("1.jpg", *BOX), ("1.jpg", "cat", 11, 21, 51, 61)]),
    ],
)
def test_boxes_of_an_unusual_layout(name, expected):
    assert list_boxes(load_case(name)) == expected


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("yolo-with-predictions-csv", {"train": 2}),
        ("folder-trainset-testset", {"train": 1, "test": 1}),
        ("voc-wrapped-objects", {"train": 2}),
        ("voc-only-zero-box", {"train": 1}),
        ("deep", {"train": 2}),
        ("yaml-typo-key", {"train": 1, "val": 1}),
        ("odd-names", {"train": 3}),
        ("yaml-other-file", {"train": 1}),
        ("zip/x.zip", {"train": 1}),
    ],
)
def test_split_sizes_of_an_unusual_layout(name, counts):
    splits = load_case(name).splits
    assert {split: len(examples) for split, examples in splits.items()} == counts
    assert all(len(example.boxes) for examples in splits.values() for example in examples)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("yolo-two-names", r"coco\.names and .*obj\.names list different classes"),
        ("same-names-dropped-folder", "second_batch/1.jpg: missing image"),
        ("coco-twice-other-class", "already has other boxes"),
        ("voc-cp1252", "not UTF-8"),
        ("coco-nan", r"annotation 1: holds NaN, at `\$\.area`"),
        ("shared_label_file", r"tile_0\.jpg and .*tile_0\.png share the label file"),
        ("yaml_duplicate_key", "the key '1' is given twice, as 'nut' and as 'washer'"),
        ("zip", "found no labels among 1 .zip; to read a zip file"),
    ],
)
def test_a_refusal_names_the_cause(name, message):
    with pytest.raises(InputError, match=message):
        load_case(name)


def test_ids_from_one_cannot_be_skipped():
    with pytest.raises(InputError, match="seem to count from 1"):
        load_case("yolo-1based-skip", skip_bad_labels=True)


def test_a_jpeg_that_is_damaged_in_the_middle(tmp_path):
    shutil.copy(CASES / "misread/damaged-in-the-middle.jpg", tmp_path / "a.jpg")
    write_image(tmp_path / "b.jpg")
    for stem in "ab":
        write_text(tmp_path / f"{stem}.txt", ROW)
    dataset = load_dataset(tmp_path, skip_bad_labels=True)
    assert len(dataset.splits["train"]) == 1
    assert "a.jpg: unreadable image" in str(dataset.problems[0])


def test_two_formats_must_agree_on_an_image(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "a.txt", ROW)
    write_text(tmp_path / "a.xml", build_voc_xml("a", [("cat", 21, 11, 60, 30)]))
    dataset = load_dataset(tmp_path)
    assert list_boxes(dataset) == [("a.jpg", "cat", 21, 11, 60, 30)]
    assert dataset.left_out == {str(tmp_path / "a.txt"): "PASCAL VOC XML has the same boxes"}
    write_text(tmp_path / "a.xml", build_voc_xml("a", [("cat", 30, 11, 60, 30)]))
    with pytest.raises(InputError, match=r"a\.xml and .*a\.txt give a\.jpg different boxes"):
        load_dataset(tmp_path)


def test_batches_from_two_tools_are_both_read(tmp_path):
    write_text(tmp_path / "classes.txt", "cat")
    for stem in "abc":
        write_image(tmp_path / f"{stem}.jpg")
    write_text(tmp_path / "a.xml", build_voc_xml("a", [("cat", 1, 2, 30, 40)]))
    write_text(tmp_path / "b.txt", ROW)
    assert list_boxes(load_dataset(tmp_path)) == [
        ("a.jpg", "cat", 1, 2, 30, 40),
        ("b.jpg", "cat", 20, 10, 60, 30),
    ]


def test_unread_files_are_listed(tmp_path):
    label_writers.write_voc_beside_images(tmp_path)
    write_image(tmp_path / "train/forgotten.jpg")
    write_text(tmp_path / "other.json", '{"boxes": []}')
    write_text(tmp_path / "found.json", '[{"bbox": [1, 2, 3, 4], "score": 0.5}]')
    dataset = load_dataset(tmp_path)
    assert {Path(path).name for path in dataset.left_out} == {
        "forgotten.jpg",
        "other.json",
        "found.json",
    }
    assert all(path in "".join(describe_dataset(dataset)) for path in dataset.left_out)


def test_a_problem_that_repeats_is_one_line(tmp_path):
    for i in range(200):
        write_text(tmp_path / f"{i}.xml", build_voc_xml(i, [BOX]))
    with pytest.raises(InputError, match="200 like this") as caught:
        load_dataset(tmp_path)
    assert len(str(caught.value).splitlines()) == 2


def test_alternative_lists_are_not_merged(tmp_path):
    for stem, name in ("a", "train.txt"), ("b", "train1.txt"):
        write_image(tmp_path / f"{stem}.jpg")
        write_text(tmp_path / f"{stem}.txt", ROW)
        write_text(tmp_path / name, f"{stem}.jpg")
    with pytest.raises(InputError, match=r"train\.txt, .*train1\.txt list different images"):
        load_dataset(tmp_path)
    assert [row[0] for row in list_boxes(load_dataset(tmp_path / "train1.txt"))] == ["b.jpg"]


def test_a_path_upward_that_also_exists_beside_the_manifest_needs_a_format(tmp_path):
    for directory, stem in ("", "above"), ("set/", "beside"):
        write_image(tmp_path / f"{directory}train/images/{stem}.jpg")
        write_text(tmp_path / f"{directory}train/labels/{stem}.txt", ROW)
    manifest = write_text(tmp_path / "set/data.yaml", "train: ../train/images\nnc: 2")
    with pytest.raises(InputError, match=r"'\.\./train/images', which could be"):
        load_dataset(manifest)
    dataset = load_dataset(manifest, format="yolo")
    assert (list_boxes(dataset)[0][0], dataset.classes) == ("above.jpg", ["0", "1"])


def test_labels_beside_images_precede_those_of_a_distant_labels_directory(tmp_path):
    write_image(tmp_path / "images/x/y/a.jpg")
    write_text(tmp_path / "images/x/y/a.txt", ROW)
    write_text(tmp_path / "labels/x/y/a.txt", "1 0.1 0.1 0.1 0.1")
    assert list_boxes(load_dataset(tmp_path / "images/x/y")) == [("a.jpg", "0", 20, 10, 60, 30)]


def test_flags_written_as_floats(tmp_path):
    write_image(tmp_path / "d.jpg")
    file = label_writers.build_coco("val")
    file["annotations"] = [
        file["annotations"][0] | {"iscrowd": value, "bbox": [index, 0, 9, 9]}
        for index, value in enumerate((0.0, 1.0, "0", True))
    ]
    dataset = load_dataset(write_text(tmp_path / "a.json", json.dumps(file)))
    assert dataset.splits["train"][0].crowd.tolist() == [False, True, False, True]


def test_a_category_that_groups_all_others_is_not_a_class():
    assert load_case("coco_group_category").classes == ["bolt", "nut", "washer"]


# The cases in which a refusal is the outcome, and a pattern of its message.
REFUSED_CASES = {
    "comment_in_class_list": "line 1: '# my classes' could be a comment",
    "huggingface_other_keys": "expected the key bbox, got bboxes",
    "voc_two_boxes_in_one_object": "has 2 <bndbox> elements",
    "yolo_score_and_track_id": "detections with a score and a track id",
}


@pytest.mark.parametrize("case", sorted((CASES / "annotations").iterdir()), ids=lambda p: p.name)
def test_an_ambiguous_export_is_read_correctly_or_refused(case):
    expected = json.loads((case / "expected.json").read_text())
    if case.name in REFUSED_CASES:
        assert expected["may_refuse"]
        with pytest.raises(InputError, match=REFUSED_CASES[case.name]):
            load_dataset(case / expected["path"])
        return
    dataset = load_dataset(case / expected["path"])
    objects = {}
    for split, image, *row in expected["objects"]:
        objects.setdefault(f"{split or 'train'}/{image}", []).append(tuple(row))
    for box in expected.get("ignored_boxes", ()):
        next(iter(objects.values())).append(("", *box))
    assert list_objects(dataset) == {key: sorted(rows) for key, rows in objects.items()}
    assert not any(e.crowd.any() for examples in dataset.splits.values() for e in examples)


def test_a_symlink_to_an_ancestor_is_not_followed(tmp_path):
    label_writers.write_voc_beside_images(tmp_path)
    (tmp_path / "train/again").symlink_to(tmp_path)
    assert len(load_dataset(tmp_path).splits["train"]) == 3
