"""The built-in networks: parameter counts, output shapes, and training with Keras."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import COCO_ANCHORS, build_coco_spec, require_backend

import yoloref
import yolotf
from yoloref import PRESETS, HeadSpec


@pytest.fixture(autouse=True)
def keras():
    require_backend()
    from yolotf.runtime.backend import keras

    keras.utils.set_random_seed(0)
    return keras


def make_spec(name, num_classes):
    if name == "yolov3":
        return build_coco_spec(num_classes)
    return HeadSpec(COCO_ANCHORS[:6], [[3, 4, 5], [0, 1, 2]], [32, 16], num_classes)


IMAGES = np.random.default_rng(0).random((2, 64, 96, 3), np.float32)
BOXES = np.array([[[4, 6, 40, 50], [50, 10, 62, 25]], [[30, 20, 90, 60], [0, 0, 0, 0]]], np.float32)
LABELS = np.array([[0, 1], [2, -1]], np.int32)


@pytest.mark.parametrize(
    ("name", "parameter_count", "rate"),
    [("yolov3", 62_001_757, 2e-4), ("yolov3-tiny", 8_858_734, 1e-3)],
)
def test_darknet_models_have_darknets_parameter_count_and_train(keras, name, parameter_count, rate):
    from yolotf.ops.losses import compute_loss_and_matches
    from yolotf.runtime.step import StepConfig, fetch_terms, get_engine

    spec = make_spec(name, 80)
    model = yolotf.build_model(name, spec)
    assert model.count_params() == parameter_count
    optimizer = keras.optimizers.SGD()
    optimizer.build(model.trainable_variables)
    step = get_engine().train_step(
        StepConfig(model, lambda *a: compute_loss_and_matches(*a, spec)), optimizer
    )
    pixels = (255 * IMAGES).astype(np.uint8)
    losses = [fetch_terms(step(pixels, BOXES, LABELS, rate)).sum() for _ in range(4)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.8 * losses[0]


def test_yolov3_has_three_scales(keras):
    raw = yolotf.build_model("yolov3", build_coco_spec(20))(keras.Input((416, 416, 3)))
    assert [grid.shape[1:] for grid in raw] == [(n, n, 3, 25) for n in (13, 26, 52)]


@pytest.mark.parametrize(
    ("targets", "strides"),
    [({"boxes": BOXES, "labels": LABELS}, [16, 8]), ((BOXES, LABELS), [16])],
    ids=["dict", "pair and one head"],
)
def test_plain_compile_and_fit(keras, targets, strides, tmp_path):
    spec = HeadSpec(COCO_ANCHORS, [[3, 4, 5], [0, 1, 2]][: len(strides)], strides, 3)
    model = yolotf.build_model("default", spec)
    config = PRESETS["ultrayolo"]
    model.compile("adam", loss=config)
    losses = model.fit(IMAGES, targets, epochs=5, verbose=0).history["loss"]
    zeros = [np.zeros((2, *shape)) for shape in spec.grid_shapes((64, 96))]
    assert_allclose(losses[0], yoloref.loss(zeros, BOXES, LABELS, spec, config).total.mean(), 1e-5)
    assert losses[-1] < 0.95 * losses[0]

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.spec, loaded.loss_config) == (spec, config)
    assert loaded.optimizer.iterations == 5
    assert_allclose(loaded(IMAGES)[0], model(IMAGES)[0], atol=1e-6)


def test_fit_adds_a_regularisers_loss(keras):
    spec = HeadSpec(COCO_ANCHORS, [[0]], [16], 3)
    model = yolotf.build_model("default", spec)
    losses = []
    for regulariser in None, lambda bias: keras.ops.sum(bias + 1):
        model.predictors[0].bias.regularizer = regulariser
        losses.append(float(model.compute_loss(y=(BOXES, LABELS), y_pred=model(IMAGES))))
    assert losses[1] - losses[0] == pytest.approx(spec.channels, abs=1e-3)


def test_unknown_names_and_strides_are_rejected():
    with pytest.raises(ValueError, match="no model is named 'yolov9'"):
        yolotf.build_model("yolov9", build_coco_spec())
    with pytest.raises(ValueError, match="distinct strides among 4, 8, 16"):
        yolotf.build_model("default", HeadSpec([(8, 8)], [[0]], [12], 1))
