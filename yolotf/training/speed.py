"""Measure how fast a model trains and detects on a device."""

import time
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from yolotf.inference.detector import Detector
from yolotf.inference.engines import build_keras_engine
from yolotf.models import round_up_image_size
from yolotf.runtime.devices import choose_strategy
from yolotf.runtime.step import fetch_terms
from yolotf.training.settings import Settings
from yolotf.training.sizing import MIN_IMAGE_SIZE
from yolotf.training.trainer import Trainer, build_trainer, translate_memory_errors, use_device
from yolotf.training.training_data import load_training_data

_WARM_UP_STEPS = 3


class Speed(NamedTuple):
    """The result of `yolotf benchmark`."""

    training: float  # Images per second.
    input_wait_fraction: float  # Of the training time.
    detection: float  # Images per second, from files to boxes, in batches.

    def __str__(self) -> str:
        return (
            f"training: {self.training:.1f} images/s, waiting for input "
            f"{self.input_wait_fraction:.1%} of the time\ndetection: {self.detection:.1f} images/s"
        )


def measure_speed(settings: Settings, seconds: float = 10.0) -> Speed:
    """Train under `settings` for `seconds` after compilation, then detect. No file is written."""
    if settings.is_built_in and settings.data is None:  # Avoid the demo's small image size.
        default_size = round_up_image_size(MIN_IMAGE_SIZE, settings.strides or ())
        settings = replace(settings, image_size=settings.image_size or default_size)
    dataset = load_training_data(settings)
    device, strategy = choose_strategy(settings.device)
    with use_device(device, strategy):
        trainer = build_trainer(settings, dataset, device, strategy)
        print(trainer.describe(), flush=True)
        trainer.build_step(is_frozen=False)
        with translate_memory_errors(trainer.recipe.settings, device):
            training_speed = _time_training(trainer, seconds)
        trainer.step.sync_variables()
    detector = Detector(build_keras_engine(trainer.network, device), trainer.metadata)
    images = [example.image for example in dataset.splits["train"][:128]]
    for _ in range(2):  # The first pass compiles.
        start_time = time.monotonic()
        count = sum(1 for _ in detector.detect_many(images))
    return Speed(*training_speed, count / (time.monotonic() - start_time))


def _time_training(trainer: Trainer, seconds: float) -> tuple[float, float]:
    """Return images per second, and the fraction of the time spent waiting for input."""
    compiled_shapes = set()
    index = warm_count = timed_count = 0
    total_seconds = wait_seconds = 0.0
    previous_results = None
    with closing(trainer.iterate_batches()) as batches:
        while trainer.strategy.all_reduce_max([total_seconds])[0] < seconds:
            start_time = time.monotonic()
            batch, device_batch = next(batches)
            ready_time = time.monotonic()
            results = trainer.train_batch(index, device_batch, trainer.recipe.learning_rate / 100)
            fetch_terms(
                previous_results or results
            )  # One step late, as the training loop reads them.
            previous_results = results
            # A new shape compiles, and meanwhile the loader runs ahead. Neither is timed.
            phase = index % trainer.recipe.settings.accumulate
            shapes = (phase, *(array.shape for array in batch if array is not None))
            warm_count = warm_count + 1 if shapes in compiled_shapes else 0
            compiled_shapes.add(shapes)
            index += 1
            if warm_count >= _WARM_UP_STEPS:
                timed_count += 1
                wait_seconds += ready_time - start_time
                total_seconds += time.monotonic() - start_time
    return timed_count * trainer.recipe.batch_size / total_seconds, wait_seconds / total_seconds
