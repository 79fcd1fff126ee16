"""The training loop: freezing, early stopping, callbacks, memory errors and time limits."""

import dataclasses
import time

import numpy as np
import pytest
from support import TINY_MODEL, require_backend

import yolotf
from yolotf import benchmark
from yolotf.data.shapes import generate_shapes
from yolotf.errors import InputError
from yolotf.models import storage
from yolotf.training.run_directory import require_unused
from yolotf.training.settings_file import read_settings
from yolotf.training.timing import Deadline


def test_a_frozen_backbone_keeps_its_weights_and_statistics(fit):
    data = dataclasses.replace(generate_shapes(8, 2, 0), classes=["a", "b", "c", "d"])
    detector = yolotf.load(fit(data=data, freeze=1), "cpu")
    assert detector.classes == ("a", "b", "c", "d")
    assert all(layer.trainable for layer in detector.network.layers)

    def is_unchanged(layer):
        trained_weights = detector.network.get_layer(layer.name).get_weights()
        return all(map(np.array_equal, layer.get_weights(), trained_weights))

    initial = storage.load_network(TINY_MODEL)
    frozen = {layer.name for layer in initial.backbone if layer.weights}
    assert {x.name for x in initial.layers if x.weights and is_unchanged(x)} == frozen
    assert len(frozen) == 4


def test_early_stopping_and_tensorboard(fit, mock_validation, read_state):
    pytest.importorskip("tensorboardX")
    scores = iter([0.3, 0.1, 0.1, 0.2, 0.3, 0.9])  # The backbone is frozen for the first three.
    mock_validation(lambda step: next(scores))
    run = fit(epochs=10, freeze=0.3, patience=2, tensorboard=True)
    assert (run.best["AP"], read_state(run).step) == (0.3, 10)
    logs = b"".join(path.read_bytes() for path in (run.folder / "tensorboard").iterdir())
    assert logs.count(b"AP50") == 5


def test_callbacks_receive_each_validation_and_can_stop_the_run(fit):
    from yolotf.runtime.backend import keras

    rows = []
    history = keras.callbacks.History()
    fit(epochs=9, callbacks=[history, lambda row: rows.append(row) or len(rows) == 2])
    assert history.history["val_AP"] == [row["AP"] for row in rows]
    assert len(rows) == 2


def test_a_callback_that_stops_between_validations_gets_a_final_one(fit, read_state):
    from yolotf.runtime.backend import keras

    class StopAfterFirstBatch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = True

    state = read_state(fit(epochs=100, callbacks=[StopAfterFirstBatch()]))
    assert (state.step, state.best_step, state.progress) == (2, 2, 1)


def test_only_a_default_batch_size_is_halved_when_memory_runs_out(fit, before_each_batch, tmp_path):
    def limit_memory(trainer, index, batch, learning_rate):
        if len(batch.images) > 4:
            raise MemoryError

    before_each_batch(limit_memory)
    assert read_settings(fit(batch_size=None).folder / "settings.yaml")["batch_size"] == 4
    with pytest.raises(InputError, match=r"out of memory .* try --batch-size 4 --accumulate 2"):
        fit("explicit", batch_size=8)
    require_unused(tmp_path / "explicit")


def test_progress_reaches_1_before_the_deadline(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    progress = [0.25]
    deadline = Deadline(100, validation_batch_count=10, progress=0.25)
    deadline.validation_durations.append(8.5 / 1.2)
    while progress[-1] < 1:
        now += 1 if now < 40 else 2
        progress.append(deadline.advance())
        assert deadline.is_ending == (now > 80)
    assert 88 <= now <= 90
    assert np.diff(progress).min() >= 0
    assert np.diff(progress).max() < 0.04


@pytest.mark.parametrize(("delayed", "seconds"), [("step", 30), ("validation", 16)])
def test_a_one_off_delay_does_not_distort_the_learning_rate(
    delayed, seconds, fit, before_each_batch, mock_validation, monkeypatch
):
    """On a mock clock, everything takes 0.1 s but the second step or the first validation."""
    clock = [0.0]
    rates = []
    validation_delays = [seconds * (delayed == "validation")]

    def time_step(trainer, index, batch, learning_rate):
        clock[0] += seconds if (delayed, index) == ("step", 1) else 0.1
        rates.append(learning_rate / trainer.recipe.learning_rate)

    def time_validation(step):
        clock[0] += validation_delays.pop() if validation_delays else 0.1
        return 0.0

    before_each_batch(time_step)
    mock_validation(time_validation)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    fit(epochs=None, minutes=1)
    assert 53 < clock[0] <= 60
    assert np.abs(np.diff(rates)).max() < 0.15


def test_the_benchmark_command(small_data, capsys):
    require_backend()
    flags = ["--data", str(small_data), "--format", "voc", "--seconds", "0.1"]
    benchmark.main(["--model", str(TINY_MODEL), *flags])
    training, detection = capsys.readouterr().out.splitlines()[-2:]
    assert "images/s, waiting for input" in training
    assert float(detection.split()[1]) > 0
