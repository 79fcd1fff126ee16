"""Merging several sources by class name."""

import numpy as np
import pytest
from label_sources import CAT, CAT_ROW, DOG, build_coco, build_csv, list_objects, write_source

from yolotf.data import Dataset, Example, load_dataset
from yolotf.errors import InputError


def test_classes_are_merged_by_name(tmp_path):
    first = write_source(tmp_path / "x", "a.jpg", {"a.txt": CAT_ROW, "classes.txt": "cat\nbird"})
    rows = build_csv(("b.jpg", "Cat", *CAT[1:]), ("b.jpg", *DOG))
    second = write_source(tmp_path / "y", "b.jpg", {"l.csv": rows})
    dataset = load_dataset([first, second, first])
    assert dataset.classes == ["cat", "bird", "dog"]
    assert len(dataset.splits["train"]) == 2
    assert list_objects(dataset) == {"train/a.jpg": [CAT], "train/b.jpg": [CAT, DOG]}
    assert not dataset.left_out


def test_a_source_without_splits_is_training_data_beside_one_with_splits(tmp_path):
    files = {f"{split}/l.json": build_coco() for split in ("train", "val")}
    first = write_source(tmp_path / "x", "train/a.jpg val/a.jpg", files)
    second = write_source(tmp_path / "y", "b.jpg", {"l.csv": build_csv(("b.jpg", *DOG))})
    expected = {"train/a.jpg": [CAT], "train/b.jpg": [DOG], "val/a.jpg": [CAT]}
    assert list_objects(load_dataset([first, second])) == expected


def test_ids_that_collide_are_dropped(tmp_path):
    sources = [
        write_source(
            tmp_path / name, "a.jpg", {"l.json": build_coco(categories=[{"id": 1, "name": name}])}
        )
        for name in ("cat", "dog")
    ]
    dataset = load_dataset(sources)
    assert [example.labels.tolist() for example in dataset.splits["train"]] == [[0], [1]]
    assert [example.id for example in dataset.splits["train"]] == [None, None]
    assert dataset.category_ids == {}


def test_class_ids_cannot_be_merged_with_names(tmp_path):
    first = write_source(tmp_path / "x", "a.jpg", {"a.txt": CAT_ROW})
    second = write_source(tmp_path / "y", "b.jpg", {"l.csv": build_csv(("b.jpg", *DOG))})
    with pytest.raises(InputError, match=r"a\.txt has class ids and no names"):
        load_dataset([first, second])


def test_a_source_without_validation_images_is_validated_too():
    rng = np.random.default_rng(0)

    def build_examples(count):
        images = rng.integers(0, 256, (count, 32, 32, 3), np.uint8)
        return [Example(image, [(1, 1, 9, 9)], [0]) for image in images]

    cats = Dataset(["cat"], {"train": build_examples(5), "val": build_examples(2)})
    dogs = Dataset(["dog"], {"train": build_examples(20)})
    splits = load_dataset([cats, dogs], hold_out=True).splits
    assert [example.labels[0] for example in splits["val"]] == [0, 0, 1, 1, 1]
    assert len(splits["train"]) == 22
    validation_only = Dataset(["dog"], {"val": build_examples(2)})
    assert len(load_dataset([dogs, validation_only], hold_out=True).splits["train"]) == 20
