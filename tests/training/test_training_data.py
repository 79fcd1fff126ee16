"""The data of a run: several sources, ignore regions, deep images, and the split on resuming."""

import dataclasses

import numpy as np
import pytest
from label_writers import build_voc_xml, write_text
from PIL import Image
from support import TINY_MODEL

import yolotf
from yolotf import train
from yolotf.data import Dataset, Example, load_dataset
from yolotf.data.shapes import generate_shapes
from yolotf.data.splitting import hash_example_images
from yolotf.errors import InputError, Interrupted
from yolotf.training.checkpoint import TrainingState
from yolotf.training.settings import Settings
from yolotf.training.settings_file import read_settings
from yolotf.training.training_data import compute_split_keys, load_training_data


def map_examples(dataset, function):
    splits = {name: list(map(function, examples)) for name, examples in dataset.splits.items()}
    return dataclasses.replace(dataset, splits=splits)


def test_several_sources_are_merged_stored_and_resumed(small_data, interrupt_at, tmp_path, capsys):
    extra = tmp_path / "more data"
    write_text(extra / "a.xml", build_voc_xml("a", [("star", 1, 1, 9, 9)], (32, 32)))
    Image.effect_noise((32, 32), 60).save(extra / "a.jpg")
    flags = ["--model", TINY_MODEL, "--epochs", 1, "--freeze", 0, "--out", tmp_path / "run"]
    interrupt_at(1)
    with pytest.raises(Interrupted):
        train.main(map(str, ["--data", small_data, "--data", extra, "--format", "VOC", *flags]))
    output = capsys.readouterr().out
    assert "train 17 images" in output
    assert f"fine-tuning {TINY_MODEL}" in output
    stored = read_settings(tmp_path / "run/settings.yaml")
    assert (stored["data"], stored["format"]) == ([str(small_data), str(extra)], "voc")
    run = yolotf.fit(out=tmp_path / "run", resume=True)
    assert set(yolotf.load(run, "cpu").classes) == {"ellipse", "rectangle", "triangle", "star"}


def test_the_label_format_reaches_the_reader(small_data):
    assert load_training_data(Settings(data=small_data, format="voc")).splits["train"]
    with pytest.raises(InputError):
        load_training_data(Settings(data=small_data, format="coco"))


@pytest.mark.parametrize("kind", ["region", "crowd"])
def test_ignored_pixels_have_no_background_loss(kind, fit, read_state, capsys):
    """The region covers each image, so only slots on the padding remain background."""
    region = (0, 0, 160, 128)

    def add_region(example):
        if kind == "region":
            return example._replace(ignore_boxes=[region])
        crowd = [False] * len(example.labels) + [True]
        boxes = [*example.boxes, region]
        return example._replace(boxes=boxes, labels=[*example.labels, 0], crowd=crowd)

    run = fit(data=map_examples(generate_shapes(8, 2, 0), add_region), epochs=1)
    assert "2 of the steps against the reference" in capsys.readouterr().out
    # The untrained model's 160 slots each cost log 2 as background.
    assert 0 < read_state(run).history[0]["noobj"] < 0.5 * 160 * np.log(2)


def test_the_intensity_range_is_chosen_once_and_used_throughout(
    fit, before_each_batch, interrupt_at, read_state, tmp_path, monkeypatch, capsys
):
    def make_thermal(example):
        pixels = example.image[..., 0].astype(np.uint16) * 4 + 7000
        return example._replace(image=pixels)

    data = map_examples(generate_shapes(8, 2, 0), make_thermal)
    interrupt_at(1)
    with pytest.raises(Interrupted):
        fit(data=data)
    low, high = read_state(tmp_path / "run").intensity_range
    assert 6800 < low < 7500 < high < 8300
    assert f"intensity range: {low:g} to {high:g}" in capsys.readouterr().out

    # Resuming keeps the stored range, and so does fine-tuning on 8-bit images.
    monkeypatch.setattr("yolotf.training.trainer.choose_intensity_range", lambda *_: (0, 1))
    ranges = set()
    before_each_batch(lambda trainer, *_: ranges.add(trainer.loader.intensity_range))
    run = fit(data=data, resume=True)
    assert ranges == {(low, high)}
    monkeypatch.undo()
    tuned = fit("tuned", model=run, epochs=1)
    assert f"fine-tuning {run.folder / 'best.keras'}, epoch" in capsys.readouterr().out
    assert yolotf.load(tuned, "cpu").metadata.intensity_range == (low, high)


def test_resuming_returns_images_with_equal_keys_to_their_own_split():
    """Background arrays have neither a name nor a label to tell them apart."""
    objects = generate_shapes(12, 0, 0).splits["train"]
    examples = [*objects[:2], *(Example(example.image) for example in objects[2:])]
    dataset = Dataset(generate_shapes(0, 0, 0).classes, {"train": examples})
    checked = load_dataset(dataset).splits["train"]
    original = dataclasses.replace(dataset, splits={"train": checked[1::2], "val": checked[::2]})
    trained_on = hash_example_images(checked[1::2])
    state = TrainingState("", compute_split_keys(original), trained_on)
    restored = load_training_data(Settings(data=dataset), state)
    assert sorted(hash_example_images(restored.splits["train"])) == sorted(trained_on)
    assert len(restored.splits["val"]) == 6
