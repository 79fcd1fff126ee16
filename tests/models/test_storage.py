"""Model metadata in `.keras` files of every format."""

import json
import zipfile

import pytest
from support import TINY_MODEL, require_backend

import yolotf
from yolotf.models import storage


def copy_with_metadata(path, fields):
    with zipfile.ZipFile(TINY_MODEL) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(
                name, json.dumps(fields) if name == "yolotf.json" else source.read(name)
            )
    return path


@pytest.mark.parametrize(
    "fields",
    [{"format": 1, "data_digest": "ab"}, {"format": 2, "trained_on": ["ab"], "stretch": None}],
)
def test_an_older_format_has_no_intensity_range_or_epoch(fields, tmp_path):
    common = {"classes": ["a", "b", "c"], "image_size": 64, "category_ids": [1, 2, 3]}
    path = copy_with_metadata(tmp_path / "old.keras", fields | common)
    model = storage.find_model(path)
    assert (model.metadata.intensity_range, model.metadata.epoch) == (None, None)
    assert model.metadata.trained_on == fields.get("trained_on", ())
    assert model.description == str(path)


def test_the_intensity_range_and_epoch_are_stored(tmp_path):
    require_backend()
    metadata = storage.find_model(TINY_MODEL).metadata._replace(
        intensity_range=(900, 4000), epoch=5
    )
    storage.save_model(tmp_path / "best.keras", storage.load_network(TINY_MODEL), metadata)
    detector = yolotf.load(tmp_path, "cpu")
    assert detector.metadata == metadata._replace(trained_on=[])
    assert detector.describe().startswith(f"model: {tmp_path / 'best.keras'}, epoch 5\n")
