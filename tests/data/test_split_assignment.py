"""Which split the names of files, directories and subsets give to labels."""

import pytest
from label_sources import CAT, CAT_ROW, build_csv, build_voc, list_objects, write_source

from yolotf.data import load_dataset
from yolotf.errors import InputError


def write_two_csv_files(root, first, second):
    files = {first: build_csv(("a.jpg", *CAT)), second: build_csv(("b.jpg", *CAT))}
    return write_source(root, "a.jpg b.jpg", files)


def write_two_directories(root, first, second):
    files = {f"{first}/a.txt": CAT_ROW, f"{second}/b.txt": CAT_ROW}
    return write_source(root, f"{first}/a.jpg {second}/b.jpg", files)


@pytest.mark.parametrize(
    ("write", "first", "second", "expected"),
    [
        (write_two_csv_files, "trainlabels.csv", "testlabels.csv", "test"),
        (write_two_csv_files, "petsTrain.csv", "petsVal.csv", "val"),
        (write_two_csv_files, "pets_trn.csv", "pets_tst.csv", "test"),
        (write_two_csv_files, "latest.csv", "contest.csv", "train"),
        (write_two_directories, "train_station", "bus_station", "train"),
        (write_two_directories, "crash_test/day", "crash_test/night", "train"),
        (write_two_directories, "crash_test/train", "crash_test/val", "val"),
        (write_two_directories, "Drone-train", "Drone-test-dev", "test"),
    ],
)
def test_split_of_the_second_name(write, first, second, expected, tmp_path):
    dataset = load_dataset(write(tmp_path, first, second))
    assert set(list_objects(dataset)) == {"train/a.jpg", f"{expected}/b.jpg"}


@pytest.mark.parametrize(
    ("write", "first", "second", "pattern"),
    [
        (write_two_directories, "highway", "crash_test", "'crash_test' could name a split"),
        (write_two_csv_files, "tubes.csv", "test_tubes.csv", "'test_tubes' could name a split"),
        (write_two_directories, "train", "bus", r"bus.b\.txt names no split"),
        (write_two_directories, "train/bus", "val/train", "names two splits"),
        (write_two_csv_files, "train_v1.csv", "train_v2.csv", "list different images for train"),
    ],
)
def test_an_ambiguous_name_is_refused(write, first, second, pattern, tmp_path):
    with pytest.raises(InputError, match=pattern):
        load_dataset(write(tmp_path, first, second))


def test_a_label_file_that_is_named_after_its_image_names_no_split(tmp_path):
    annotation = {"label": "cat", "coordinates": {"x": 30, "y": 40, "width": 40, "height": 40}}
    files = {
        f"{stem}.json": [{"image": f"{stem}.jpg", "annotations": [annotation]}]
        for stem in ("a", "test_01")
    }
    dataset = load_dataset(write_source(tmp_path, "a.jpg test_01.jpg", files))
    assert set(list_objects(dataset)) == {"train/a.jpg", "train/test_01.jpg"}


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "a.jpg", "val.txt": "b.jpg"},
        {"train.txt": "a", "val.txt": "b"},
        {"val.txt": "b.jpg"},
        {"data.yaml": "train: [a.jpg]\nval: [b.jpg]\nnames: [cat]"},
    ],
    ids=["paths", "stems", "only val", "manifest"],
)
def test_lists_of_images_split_labels_in_another_format(lists, tmp_path):
    write_source(tmp_path, "a.jpg b.jpg", {"a.xml": build_voc(), "b.xml": build_voc(), **lists})
    assert list_objects(load_dataset(tmp_path)) == {"train/a.jpg": [CAT], "val/b.jpg": [CAT]}


def test_image_directories_split_labels_that_name_no_split(tmp_path):
    files = {"all.csv": build_csv(("train/a.jpg", *CAT), ("test/a.jpg", *CAT))}
    dataset = load_dataset(write_source(tmp_path, "train/a.jpg test/a.jpg", files))
    assert list_objects(dataset) == {"train/a.jpg": [CAT], "test/a.jpg": [CAT]}


def test_splits_survive_when_the_preferred_format_has_none(tmp_path):
    write_two_directories(tmp_path, "train", "val")
    files = {"all.csv": build_csv(("train/a.jpg", *CAT), ("val/b.jpg", *CAT))}
    dataset = load_dataset(write_source(tmp_path, "", files))
    assert list_objects(dataset) == {"train/a.jpg": [CAT], "val/b.jpg": [CAT]}


@pytest.mark.parametrize(
    ("write", "first", "second"),
    [
        (write_two_csv_files, "x/pets_train.csv", "y/pets_val.csv"),
        (write_two_csv_files, "train/labels.csv", "valid/labels.csv"),
        (write_two_directories, "Drone-train", "Drone-val"),
    ],
)
def test_separate_sources_keep_their_splits(write, first, second, tmp_path):
    write(tmp_path, first, second)
    dataset = load_dataset([tmp_path / first, tmp_path / second])
    assert set(list_objects(dataset)) == {"train/a.jpg", "val/b.jpg"}
