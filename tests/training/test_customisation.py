"""Training with other losses and models: presets, configs, functions and Keras backbones."""

import dataclasses

import numpy as np
import pytest
from support import require_backend

import yolotf
from yoloref import PRESETS
from yolotf.data import load_dataset
from yolotf.data.loader import Batch
from yolotf.data.shapes import generate_shapes
from yolotf.errors import CheckFailed, InputError
from yolotf.models import storage
from yolotf.training.recipe import LOSS, resolve_recipe
from yolotf.training.settings import Settings
from yolotf.training.settings_file import read_settings

IMAGE = np.asarray(generate_shapes(1, 0, 0).splits["train"][0].image)


def make_data_with_regions():
    data = generate_shapes(8, 2, 0)
    train = [example._replace(ignore_boxes=[(0, 0, 90, 70)]) for example in data.splits["train"]]
    return dataclasses.replace(data, splits={**data.splits, "train": train})


@pytest.mark.parametrize(
    ("loss", "coding", "branches"),
    [
        ("darknet", "anchors", 1),
        ("yolov5", "anchors", 1),
        ("yolox", "yolox", 1),
        ("YOLO11", "dfl", 1),
        ("yolo26", "distance", 2),
    ],
)
def test_a_preset_trains_its_own_head_and_is_verified(loss, coding, branches, fit, capsys):
    detector = yolotf.load(fit(data=make_data_with_regions(), loss=loss), "cpu")
    assert (detector.network.spec.coding, detector.network.spec.branches) == (coding, branches)
    assert "of the steps against the reference" in capsys.readouterr().out
    assert detector.detect(IMAGE, score=0, limit=1).boxes.shape == (1, 4)


@pytest.mark.parametrize("preset", ["yolox", "yolov10", "yolo11", "yolo26"])
def test_fine_tuning_an_anchor_free_model_keeps_its_head_and_preset(preset):
    dataset = load_dataset(generate_shapes(4, 0, 0))
    spec = PRESETS[preset].build_spec(yolotf.HeadSpec([(9, 9)], [[0]], [8], 3))
    base = spec, storage.ModelMetadata(dataset.classes, 64, ())
    recipe = resolve_recipe(Settings(), dataset, False, 1, base)
    assert (recipe.spec is spec, recipe.loss) == (True, PRESETS[preset])


def test_a_config_is_stored_in_the_checkpoint_and_the_settings(fit, read_state):
    config = dataclasses.replace(PRESETS["yolox"], box_weight=2)
    run = fit(loss=config, epochs=1)
    assert read_state(run).loss == config.to_json()
    assert Settings(**read_settings(run.folder / "settings.yaml")).loss == config


def test_a_loss_function_trains_as_its_config_does(fit, read_weights, capsys):
    def my_loss(raw, boxes, labels, spec, ignore_boxes=None):
        return {"all": yolotf.loss(raw, boxes, labels, spec, LOSS, ignore_boxes=ignore_boxes).total}

    settings = {"data": make_data_with_regions(), "precision": "float32"}
    run = fit(loss=my_loss, **settings)
    assert "only checked to be finite" in capsys.readouterr().out
    assert "all" in (run.folder / "history.csv").read_text().splitlines()[0].split(",")
    np.testing.assert_allclose(
        read_weights(run), read_weights(fit("config", **settings)), atol=1e-3
    )
    with pytest.raises(InputError, match=r"fit\(loss=my_loss\)"):
        fit(resume=True, **settings)

    def nan_loss(raw, boxes, labels, spec):
        return my_loss(raw, boxes, labels, spec)["all"] * np.nan

    with pytest.raises(CheckFailed, match="stopped at step 1: the loss is nan"):
        fit("nan", loss=nan_loss, **settings)
    assert "has no parameter ignore_boxes" in capsys.readouterr().out


def test_a_required_ignore_boxes_parameter_gets_padding_if_the_data_has_no_regions():
    require_backend()
    from yolotf.training.objective import FunctionLoss

    received = []

    def my_loss(raw, boxes, labels, spec, *, ignore_boxes):
        received.append(np.asarray(ignore_boxes).tolist())
        return 0.0

    batch = Batch(np.zeros((1, 32, 32, 3)), np.zeros((1, 1, 4)), np.zeros((1, 1), np.int32))
    FunctionLoss(my_loss, yolotf.AnchorFreeSpec((8,), 1), batch)
    assert received == [[[[0, 0, 0, 0]]]]


def build_backbone(l2_weight=0.0, last_layer=None):
    require_backend()
    from yolotf.runtime.backend import keras, layers

    keras.utils.set_random_seed(0)
    regulariser = keras.regularizers.L2(l2_weight) if l2_weight else None
    images = x = keras.Input((64, 64, 3))
    for _ in range(3):
        convolution = layers.Conv2D(4, 3, 2, "same", kernel_regularizer=regulariser)
        x = keras.Sequential([convolution, layers.BatchNormalization(), layers.ReLU()])(x)
    return keras.Model(images, last_layer(x) if last_layer else x)


def test_the_regulariser_of_a_nested_backbone_is_applied(fit):
    norms = []
    for l2_weight in 0, 1e4:
        model = build_backbone(l2_weight)
        run = fit(str(l2_weight), model=model, image_size=64, epochs=4, learning_rate=0.02)
        norms.append(np.square(model.layers[1].get_weights()[0]).sum())
    assert norms[1] < 0.9 * norms[0]
    assert yolotf.load(run, "cpu").classes == tuple(generate_shapes(1, 0, 0).classes)


def test_a_frozen_custom_backbone_is_unchanged(fit):
    model = build_backbone()
    initial_weights = model.get_weights()
    fit(model=model, image_size=64, freeze=1, epochs=1)
    assert all(map(np.array_equal, initial_weights, model.get_weights()))
    assert len(model.trainable_weights) == 12


def test_a_model_that_could_not_be_loaded_is_rejected_before_training(fit):
    from yolotf.runtime.backend import layers

    with pytest.raises(InputError, match="could not be loaded"):
        fit(model=build_backbone(last_layer=layers.Lambda(lambda x: x)), image_size=64)


def test_a_model_trained_by_keras_fit_becomes_a_detector(tmp_path):
    model = yolotf.build_model(build_backbone(), yolotf.AnchorFreeSpec((8, 16), 1))
    model.compile("adam", loss=PRESETS["yolo11"])
    targets = {"boxes": np.float32([[[8, 8, 40, 50]]] * 2), "labels": np.int32([[0]] * 2)}
    model.fit(np.ones((2, 64, 64, 3), np.float32), targets, verbose=0)
    detector = yolotf.as_detector(model, ["cat"], 64)
    detector.save(tmp_path / "cat.keras")
    expected = detector.detect(IMAGE, limit=1)
    assert expected.names == ["cat"]
    reloaded = yolotf.load(tmp_path / "cat.keras").detect(IMAGE, limit=1)
    np.testing.assert_allclose(reloaded.boxes, expected.boxes)


def test_a_step_that_xla_cannot_compile_runs_without_xla(fit, monkeypatch, capsys):
    tf = pytest.importorskip("tensorflow")
    from yolotf.runtime.step import StepConfig

    def host_only_loss(raw, *rest):
        tf.debugging.check_numerics(tf.numpy_function(np.abs, [raw[0]], tf.float32), "")
        return yolotf.loss(raw, *rest).total

    monkeypatch.setattr(
        "yolotf.training.trainer.StepConfig", lambda *a, **k: StepConfig(*a, **k | {"xla": True})
    )
    assert fit(loss=host_only_loss, epochs=1).best
    assert "XLA cannot compile the step" in capsys.readouterr().out
