"""Settings, their YAML files, and how the two are merged."""

import numpy as np
import pytest

import yolotf
from yolotf.errors import InputError
from yolotf.training.fit import merge_settings
from yolotf.training.settings import SETTING_NAMES
from yolotf.training.settings_file import read_settings


@pytest.fixture
def write_config(tmp_path):
    def write_config(text):
        (tmp_path / "a.yaml").write_bytes(text.encode())
        return tmp_path / "a.yaml"

    return write_config


def test_stored_settings_repeat_a_run_and_flags_override_them(
    fit, small_data, read_weights, tmp_path
):
    first = fit(data=small_data, flip=0.2, multi_scale=True, epochs=1, anchors="9,9 20,20")
    config = first.folder / "settings.yaml"
    repeated = yolotf.fit(config=config, out=tmp_path / "repeated")
    assert np.array_equal(read_weights(repeated), read_weights(first))
    merged = merge_settings({"config": config, "minutes": 0.01, "multi_scale": False})
    assert (merged.flip, merged.minutes, merged.epochs, merged.multi_scale) == (
        0.2,
        0.01,
        None,
        False,
    )


@pytest.mark.parametrize(("model", "weights"), [("ResNet50", "imagenet"), ("large", None)])
def test_another_model_keeps_the_configs_weights_if_it_has_them(model, weights, write_config):
    config = write_config("model: resnet18\nweights: imagenet")
    assert merge_settings({"config": config, "model": model}).weights == weights


def test_a_hand_written_config(write_config, tmp_path):
    text = "\ufeff# mine\r\nLearning-Rate: 1e-3\r\ndata: pics\r\nanchors: [[1, 2], [3, 4]]\r\n"
    assert read_settings(write_config(f"{text}multi scale: Yes\r\nflip: 0,25\r\nepochs:")) == {
        "learning_rate": 0.001,
        "data": str(tmp_path / "pics"),
        "anchors": "1 2 3 4",
        "multi_scale": True,
        "flip": 0.25,
    }


@pytest.mark.parametrize("format_lines", ["format: COCO", "format: 3\nlabel_format: coco"])
def test_a_config_lists_several_sources_and_their_format(format_lines, write_config, tmp_path):
    config = write_config(f"{format_lines}\ndata:\n  - day shift\n  - /night")
    settings = merge_settings({"config": config})
    assert (settings.data, settings.format) == ([str(tmp_path / "day shift"), "/night"], "coco")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nepoch: 3", "line 2: there is no setting 'epoch'; did you mean 'epochs'"),
        ("data: a\ndata: b", "line 2: data is given twice"),
        ("data: []", "line 1: data is an empty list"),
        ("data:\n- a\n-", "line 1: data has an empty list item"),
        ("flip: 3", "line 1: flip must be a number from 0 to 1"),
        ("format: 4", "needs a newer yolotf"),
        ("seed: !!python/object/apply:os.getpid []", "seed is missing"),
        ("epochs=3", "expected lines such as"),
    ],
)
def test_an_invalid_config_is_rejected(text, cause, write_config):
    with pytest.raises(InputError, match=cause):
        yolotf.fit(config=write_config(text))


def test_a_misspelt_setting_gets_a_hint():
    with pytest.raises(InputError, match="did you mean 'epochs'"):
        yolotf.fit(None, epoch=3)


def test_the_docstring_of_fit_lists_every_setting():
    assert all(f" {name}=" in yolotf.fit.__doc__ for name in SETTING_NAMES)
