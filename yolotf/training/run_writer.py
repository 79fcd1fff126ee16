"""Validate the model that is being trained, and write the files of its run directory."""

import csv
import shutil
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from yolotf.data import Example
from yolotf.evaluation.coco import compute_coco_metrics, detect_for_scoring
from yolotf.inference.detector import Detector
from yolotf.inference.engines import build_keras_engine
from yolotf.models import storage
from yolotf.output import write_atomically
from yolotf.plotting.training import draw_sample_detections, draw_training_curves
from yolotf.runtime.backend import keras
from yolotf.training.checkpoint import TrainingState, write_checkpoint
from yolotf.training.run_directory import CHECKPOINT_FILE
from yolotf.training.trainer import Trainer

DETECTIONS_FILE = "detections.png"
_ESTIMATED_SAVE_SECONDS = 2
_PLOT_INTERVAL_SECONDS = 60  # A plot takes as long as ten steps of a small model.

Row = Mapping[str, float]


class RunWriter:
    """Validates `trainer`'s model on `val_examples`, and writes to the run `directory`."""

    def __init__(self, trainer: Trainer, val_examples: Sequence[Example], directory: Path) -> None:
        self.trainer = trainer
        self.val_examples = val_examples
        self.directory = directory
        engine = build_keras_engine(trainer.network, trainer.device)
        if keras.backend.backend() == "jax":  # JAX compiles each shape, so pad all to one square.
            engine = engine._replace(multiple=trainer.metadata.image_size)
        self.detector = Detector(engine, trainer.metadata)
        self.last_plot_time = time.monotonic()

    def compute_metrics(self) -> dict[str, Any]:
        """Return the COCO metrics of the current weights."""
        self.trainer.step.sync_variables()
        (detections,) = detect_for_scoring(self.detector, self.val_examples)
        return compute_coco_metrics(self.val_examples, detections, self.detector.classes)

    def estimate_validation_seconds(self) -> float:
        """Extrapolate the duration of validating and saving from 16 images."""
        sample = self.val_examples[:16]
        start_time = time.monotonic()
        detect_for_scoring(self.detector, sample)
        seconds_per_image = (time.monotonic() - start_time) / len(sample)
        return seconds_per_image * len(self.val_examples) + _ESTIMATED_SAVE_SECONDS

    def save(self, state: TrainingState, stop_row: Row | None = None) -> None:
        """Write the checkpoint first: after a kill, `write_outputs` restores the rest from it."""
        write_checkpoint(self.directory / CHECKPOINT_FILE, self.trainer.create_checkpoint(state))
        self.write_outputs(state, stop_row)

    def write_outputs(self, state: TrainingState, stop_row: Row | None = None) -> None:
        """Write the models, the history and the plots.

        Args:
            state: The state that belongs to the current weights.
            stop_row: The validation of an interrupted run, shown after `state.history`.
        """
        epoch = self.trainer.recipe.get_epoch_number(state.step)
        metadata = self.trainer.metadata._replace(epoch=epoch)
        storage.save_model(self.directory / storage.LAST_MODEL_NAME, self.trainer.network, metadata)
        if state.best_step == state.step:
            with write_atomically(self.directory / storage.BEST_MODEL_NAME) as temporary_path:
                shutil.copyfile(self.directory / storage.LAST_MODEL_NAME, temporary_path)
            self._draw_detections()
        rows: list[Row] = [*state.history, *([stop_row] if stop_row else [])]
        if not rows:
            return
        _write_csv(self.directory / "history.csv", rows)
        if self.trainer.recipe.settings.tensorboard and rows[-1]["step"] == state.step:
            _log_to_tensorboard(self.directory / "tensorboard", rows[-1])
        is_plot_due = time.monotonic() - self.last_plot_time > _PLOT_INTERVAL_SECONDS
        if is_plot_due or stop_row or state.progress >= 1:
            names = self.trainer.loss.term_names
            curve = state.loss_curve or [[row[key] for key in ("epoch", *names)] for row in rows]
            draw_training_curves(self.directory / "curves.png", curve, names, rows)
            self.last_plot_time = time.monotonic()

    def _draw_detections(self) -> None:
        images = [example.image for example in self.val_examples]
        detect = partial(self.detector.detect, limit=1000)
        draw_sample_detections(self.directory / DETECTIONS_FILE, images, detect)


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows([f"{value:.7g}" for value in row.values()] for row in rows)


def _log_to_tensorboard(directory: Path, row: Row) -> None:
    from tensorboardX import SummaryWriter

    step = int(row["step"])
    with SummaryWriter(str(directory), filename_suffix=f".{step}") as writer:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], step)
