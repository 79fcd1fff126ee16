"""The training loop, for every backend."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from yolotf.data import Dataset, Example
from yolotf.data.images import UnreadableImage
from yolotf.data.loader import Batch
from yolotf.errors import InputError, Interrupted
from yolotf.models import storage
from yolotf.runtime.devices import choose_strategy
from yolotf.runtime.signals import defer_signals
from yolotf.runtime.step import LossResult, fetch_terms
from yolotf.training.callbacks import UserCallbacks
from yolotf.training.checkpoint import Checkpoint, TrainingState
from yolotf.training.history import EarlyStopping, History
from yolotf.training.progress import ProgressReporter
from yolotf.training.run_directory import CHECKPOINT_FILE, SETTINGS_FILE, lock_run_directory
from yolotf.training.run_writer import DETECTIONS_FILE, RunWriter
from yolotf.training.settings import Settings
from yolotf.training.settings_file import write_settings
from yolotf.training.timing import RunTimer, Throughput
from yolotf.training.trainer import (
    OutOfMemory,
    Trainer,
    build_trainer,
    translate_memory_errors,
    use_device,
)
from yolotf.training.training_data import compute_label_digest, compute_split_keys
from yolotf.training.verification import ReferenceVerifier


def train_model(
    settings: Settings,
    dataset: Dataset,
    checkpoint: Checkpoint | None,
    start_time: float,
    callbacks: Sequence[Any] = (),
) -> tuple[Path, dict[str, Any]]:
    """Set up the devices and the run directory, and train to the end of the schedule.

    Args:
        settings: The user's settings, from flags, a config file or the resumed run.
        dataset: The splits "train" and "val".
        checkpoint: The checkpoint to resume from, if any.
        start_time: The value of `time.monotonic` from which `settings.minutes` counts.
        callbacks: As for `fit`.

    Returns:
        The run directory, and the validation metrics of the best model.
    """
    if settings.tensorboard and not find_spec("tensorboardX"):
        raise ModuleNotFoundError(
            "--tensorboard needs tensorboardX: run pip install '.[tensorboard]'",
            name="tensorboardX",
        )
    device, strategy = choose_strategy(settings.device)
    with ExitStack() as stack:
        stack.enter_context(strategy.translate_worker_errors())
        stack.enter_context(use_device(device, strategy))
        stack.enter_context(translate_memory_errors(settings, device))
        trainer = build_trainer(settings, dataset, device, strategy, checkpoint)
        directory = Path(settings.out or "")
        if strategy.rank == 0:
            directory = stack.enter_context(lock_run_directory(settings.out, settings.resume))
        while True:
            state = checkpoint.state if checkpoint else TrainingState(compute_label_digest(dataset))
            state.split_keys = state.split_keys or compute_split_keys(dataset)
            try:
                with translate_memory_errors(trainer.recipe.settings, device):
                    val = dataset.splits["val"]
                    Loop(trainer, state, directory, val, start_time, callbacks).run(checkpoint)
                return directory, state.best_metrics
            except OutOfMemory:
                # Only a default batch size is reduced, on one device, before the first update.
                batch_size = trainer.recipe.batch_size
                can_reduce = batch_size > 1 and strategy.replica_count == 1
                if settings.batch_size or state.step or not can_reduce:
                    raise
            print(f"a batch size of {batch_size} does not fit in memory; halving it", flush=True)
            smaller_settings = replace(settings, batch_size=batch_size // 2)
            trainer = build_trainer(smaller_settings, dataset, device, strategy)


class Loop:
    """Runs `trainer` from `state` to the end of its schedule. Only rank 0 validates and writes."""

    def __init__(
        self,
        trainer: Trainer,
        state: TrainingState,
        directory: Path,
        val_examples: Sequence[Example],
        start_time: float,
        callbacks: Sequence[Any] = (),
    ) -> None:
        is_chief = trainer.strategy.rank == 0
        self.trainer = trainer
        self.recipe = recipe = trainer.recipe
        self.state = state
        self.directory = directory
        self.writer = RunWriter(trainer, val_examples, directory) if is_chief else None
        self.verifier = ReferenceVerifier(trainer, directory)
        self.reporter = ProgressReporter(is_silent=not is_chief)
        self.callbacks = UserCallbacks(callbacks if is_chief else (), trainer.network)
        self.history = History(state, trainer.loss.term_names, recipe.settings.accumulate)
        self.early_stopping = EarlyStopping(state, recipe.settings.patience, recipe.freeze < 1)
        self.timer = RunTimer(recipe, state, len(val_examples), start_time)
        self.throughput = Throughput()
        self.learning_rate = 0.0
        # The last batch with its index and results. They are read one step late, while the device
        # computes the next batch.
        self.unverified_batch: tuple[int, Batch, Sequence[LossResult]] | None = None

    @property
    def epoch(self) -> float:
        return self.state.step / self.recipe.steps_per_epoch

    def run(self, checkpoint: Checkpoint | None) -> None:
        """Train, with the optimiser's variables restored from `checkpoint` if there is one."""
        trainer = self.trainer
        state = self.state
        print_line = self.reporter.print_line
        (max_step,) = trainer.strategy.all_reduce_max([state.step])
        min_step = -trainer.strategy.all_reduce_max([-state.step])[0]  # min(x) = −max(−x).
        if min_step != max_step:
            raise InputError(
                f"the workers would resume at steps from {min_step:.0f} to {max_step:.0f}; "
                f"every worker must read the same checkpoint in {self.directory}"
            )
        if not self.recipe.freeze:
            state.unfrozen_at = 0.0
        trainer.build_step(state.is_backbone_frozen, checkpoint and checkpoint.optimizer_values)
        print_line(trainer.describe())
        if self.writer:
            write_settings(self.directory / SETTINGS_FILE, self.recipe.settings)
        if checkpoint and self.writer:
            self.writer.write_outputs(state)
            status = "resuming from" if state.progress < 1 else "the run has already finished:"
            path = self.directory / CHECKPOINT_FILE
            print_line(f"{status} {path}, epoch {self.epoch:.1f}, step {state.step}")
        with closing(self.reporter.bar):
            try:
                if state.progress < 1:
                    self._run_steps()
            except UnreadableImage as error:
                if not state.step:
                    raise
                state.progress = min(state.progress, 1 - 1e-9)  # The final validation is still due.
                self._save_interrupted_run()
                raise InputError(
                    f"{error}; saved at step {state.step}. Restore or delete the image, and "
                    f"continue with: --resume --skip-bad-labels --out {self.directory}"
                ) from None
        if self.recipe.settings.minutes and state.step < 20:
            print_line(f"warning: --minutes left time for only {state.step} steps")
        if self.writer:
            if self.history.is_still_improving():
                print_line("the mAP was still improving: a longer run should give a better model")
            self._report_best_model()

    def _run_steps(self) -> None:
        state = self.state
        print_line = self.reporter.print_line
        all_reduce_max = self.trainer.strategy.all_reduce_max
        first_index = state.step * self.recipe.settings.accumulate
        print_line(f"checked: {self.verifier.verify_before_training(first_index)}")
        self.throughput = Throughput()
        self.callbacks.on_train_begin(len(state.history))
        with (
            defer_signals() as signals,
            closing(self.trainer.iterate_batches(first_index)) as batches,
        ):
            while state.progress < 1:
                self._train_step(batches)
                progress = max(self.timer.advance(), float(self.callbacks.should_stop))
                # The workers must agree on each of these decisions.
                state.progress, skips_validation, signal_number = all_reduce_max(
                    [progress, not self.timer.is_validation_due(progress), max(signals, default=0)]
                )
                if state.progress >= 1 or not skips_validation:
                    self._validate_on_schedule()
                self.history.update_curve(self.epoch)
                if state.loss_curve:
                    _, *latest_terms = state.loss_curve[-1]
                    self.reporter.report_step(state.progress, self.epoch, sum(latest_terms))
                if signal_number and state.progress < 1:
                    self._save_interrupted_run()
                    self.trainer.strategy.wait_for_workers()  # Rank 0 fails if one exits early.
                    advice = f"continue with: --resume --out {self.directory}"
                    raise Interrupted(f"saved at step {state.step}; {advice}", int(signal_number))
                if self.timer.is_save_due():
                    self._save()
        if self.callbacks.should_stop:
            print_line("stopped early at the request of a callback")
        self.callbacks.on_train_end()
        if count := self.verifier.check_count:
            seconds = self.verifier.total_seconds
            print_line(f"checked: {count} of the steps against the reference, in {seconds:.1f} s")

    def _train_step(self, batches: Iterator[tuple[Batch, Batch]]) -> None:
        state = self.state
        if state.is_backbone_frozen and state.progress >= self.recipe.freeze:
            self.trainer.step.sync_variables()
            self.trainer.build_step(is_frozen=False)
            state.unfrozen_at = state.progress
        optimizer_start = state.unfrozen_at or 0.0  # Unfreezing creates a new optimiser.
        self.learning_rate = self.recipe.get_learning_rate(state.progress, optimizer_start)
        batch_count = self.recipe.settings.accumulate
        for index in range(state.step * batch_count, (state.step + 1) * batch_count):
            wait_start = time.monotonic()
            batch, device_batch = next(batches)
            self.throughput.input_wait_seconds += time.monotonic() - wait_start
            results = self.trainer.train_batch(index, device_batch, self.learning_rate)
            self._verify_and_record_batch()
            self.unverified_batch = index, batch, results
            self.throughput.image_count += self.recipe.batch_size
        state.step += 1
        state.steps_since_validation += 1

    def _verify_and_record_batch(self) -> None:
        if self.unverified_batch:
            index, batch, results = self.unverified_batch
            self.unverified_batch = None
            terms = fetch_terms(results)
            self.verifier.verify_batch(index, batch, results, terms)
            means = terms.mean(axis=1, dtype=float)
            self.history.record_batch(means)
            self.callbacks.on_batch_end(index, float(means.sum()))

    def _validate(self, writer: RunWriter) -> dict[str, float]:
        """Score the current weights, note them if they are the best, and return a history row."""
        state = self.state
        speed_columns = self.throughput.summarize()
        metrics = writer.compute_metrics()
        if is_best := metrics["AP"] >= state.best_metrics.get("AP", -math.inf):
            state.best_metrics = metrics
            state.best_step = state.step
        row = {"epoch": self.epoch, "step": state.step, "learning_rate": self.learning_rate}
        row |= (
            self.history.get_mean_losses() | {k: metrics[k] for k in ("AP50", "AP")} | speed_columns
        )
        self.reporter.report_validation(state.progress, row, is_best)
        return row

    def _validate_on_schedule(self) -> None:
        state = self.state
        self._verify_and_record_batch()
        if self.writer:
            start_time = time.monotonic()
            self.history.append_row(self._validate(self.writer))
            if self.early_stopping.record_validation() and state.progress < 1:
                cause = f"no higher mAP in {state.unimproved_count} validations"
                self.reporter.print_line(f"stopping early: {cause}")
                state.progress = 1.0
            self.callbacks.on_validation_end(state.history)
            state.progress = max(state.progress, float(self.callbacks.should_stop))
            self.history.update_curve(self.epoch)
            self._save()
            seconds = time.monotonic() - start_time
            self.timer.record_validation(seconds, self.writer.estimate_validation_seconds)
        (state.progress,) = self.trainer.strategy.all_reduce_max([state.progress])
        self.throughput = Throughput()

    def _save_interrupted_run(self) -> None:
        """Save, then validate, so that `best.keras` takes the latest weights into account.

        This validation is hidden from the stored history, early stopping and the callbacks, so
        that the resumed run equals an uninterrupted one.
        """
        self._save()  # The process may be killed before the validation ends.
        if self.writer and self.state.steps_since_validation:
            self.reporter.print_line("checkpoint saved; validating (Ctrl-C skips this)")
            with suppress(UnreadableImage):
                self.writer.save(self.state, self._validate(self.writer))
        if self.state.best_metrics:
            self._report_best_model()

    def _save(self) -> None:
        self._verify_and_record_batch()  # Weights are saved only after their step is verified.
        self.timer.record_save()
        if self.writer:
            self.writer.save(self.state)

    def _report_best_model(self) -> None:
        metrics = self.state.best_metrics
        epoch = self.recipe.get_epoch_number(self.state.best_step)
        self.reporter.print_line(
            f"best model: {self.directory / storage.BEST_MODEL_NAME}, epoch {epoch} "
            f"(val mAP50 {metrics['AP50']:.3f}, mAP {metrics['AP']:.3f})\n"
            f"sample detections: {self.directory / DETECTIONS_FILE}"
        )
