import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support import TINY_MODEL, require_backend

import yolotf
from yolotf.data.shapes import generate_shapes
from yolotf.training.checkpoint import read_checkpoint


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Train the tiny model for a few steps, in this process, into `tmp_path / name`."""
    require_backend()
    # A slow machine must not skip validations.
    monkeypatch.setattr("yolotf.training.timing._UNBUDGETED_SECONDS", np.inf)

    def fit(name="run", data=None, **settings):
        defaults = {"model": TINY_MODEL, "epochs": 2, "batch_size": 4, "freeze": 0, "device": "cpu"}
        return yolotf.fit(
            data or generate_shapes(8, 2, 0), out=tmp_path / name, **defaults | settings
        )

    return fit


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """A VOC directory with a few images of shapes."""
    import label_writers

    directory = tmp_path_factory.mktemp("small") / "shapes"
    label_writers.write_shapes_as_voc(directory, (16, 2, 0))
    return directory


@pytest.fixture
def read_state():
    return lambda run: read_checkpoint(Path(run, "checkpoint.npz")).state


@pytest.fixture
def read_weights():
    """Return all the weights and statistics in a run's checkpoint as one vector."""

    def read_weights(run):
        weights = read_checkpoint(Path(run, "checkpoint.npz")).weights
        return np.concatenate([array.ravel() for array in weights])

    return read_weights


@pytest.fixture
def before_each_batch(monkeypatch):
    """Register a function of (trainer, index, batch, learning_rate), in place of any earlier one.

    If it returns a batch, the step trains on that.
    """
    require_backend()
    from yolotf.training.trainer import Trainer

    original = Trainer.train_batch

    def register(hook):
        def train_batch(trainer, index, batch, learning_rate):
            replacement = hook(trainer, index, batch, learning_rate)
            return original(trainer, index, replacement or batch, learning_rate)

        monkeypatch.setattr(Trainer, "train_batch", train_batch)

    return register


@pytest.fixture
def interrupt_at(before_each_batch):
    """Send this process a signal during the batch of that number, counted from 1."""

    def register(batch_number, signal_number=signal.SIGINT):
        def send_signal(trainer, index, *_):
            if index + 1 == batch_number:
                os.kill(os.getpid(), signal_number)

        before_each_batch(send_signal)

    return register


@pytest.fixture
def mock_validation(monkeypatch):
    """Replace each validation's mAP by a function of the number of completed updates."""
    require_backend()
    from yolotf.training.run_writer import RunWriter

    def register(get_score):
        def compute_metrics(writer):
            writer.trainer.step.sync_variables()
            step = int(writer.trainer.optimizer.iterations.numpy())
            return dict.fromkeys(["AP", "AP50"], get_score(step))

        monkeypatch.setattr(RunWriter, "compute_metrics", compute_metrics)

    return register


@pytest.fixture
def copy_stored_run(tmp_path):
    """Copy the golden run of that checkpoint format, with its data, and return the directory."""
    return lambda number: shutil.copytree(
        TINY_MODEL.with_name(f"run_format_{number}"), tmp_path / "copy"
    )
