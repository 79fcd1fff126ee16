"""The clocks of a run: its progress, its throughput, and when to validate and save."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from yolotf.training.checkpoint import TrainingState
from yolotf.training.recipe import Recipe

_SAVE_INTERVAL_SECONDS = 300  # The most work that a killed process loses.
_VALIDATION_TIME_FRACTION = 0.05  # The budget for validating and saving.
_UNBUDGETED_SECONDS = 30  # A run with a fixed epoch count ignores that budget for this long.


class Deadline:
    """Measures progress by the clock, for a run that must end, and be saved, by `end_time`.

    Args:
        end_time: A value of `time.monotonic`.
        validation_batch_count: The size of the validation split, in batches.
        progress: The progress so far, from 0 to 1.
    """

    def __init__(self, end_time: float, validation_batch_count: float, progress: float) -> None:
        self.end_time = end_time
        self.validation_batch_count = validation_batch_count
        self.progress = progress
        self.last_step_time: float | None = None
        self.step_durations = deque([0.0], maxlen=20)
        self.validation_durations: list[float] = []  # Each includes saving.
        self.is_ending = False  # Whether validating now would leave no time for the final one.

    def advance(self) -> float:
        """Record the end of a step, and return the new progress."""
        now = time.monotonic()
        duration = 0.0 if self.last_step_time is None else now - self.last_step_time
        self.last_step_time = now
        self.step_durations += [duration] if duration else []
        # Compiling and validating are not progress, so cap a step at 4× the lower quartile.
        step_seconds = sorted(self.step_durations)[len(self.step_durations) // 4]
        duration = min(duration, 4 * step_seconds)
        # Reserve time for the final validation. Until one is timed, a batch costs 0.7 steps.
        reserved = 5 + 0.7 * self.validation_batch_count * step_seconds
        if self.validation_durations:  # The minimum of two discards a one-off delay.
            reserved = 1.5 + 1.2 * min(self.validation_durations[-2:])
        remaining = self.end_time - reserved - now
        self.is_ending = remaining < reserved
        if remaining <= step_seconds:
            self.progress = 1.0
        else:  # Spread the rest of the schedule over the remaining time.
            self.progress += (1 - self.progress) * duration / (duration + remaining)
        return self.progress


class RunTimer:
    """Decides how far a run has progressed, and when it validates and saves.

    Args:
        recipe: Gives the length of the run.
        state: The state that the loop updates.
        validation_size: The number of validation images.
        start_time: When this process started, as a value of `time.monotonic`.
    """

    def __init__(
        self, recipe: Recipe, state: TrainingState, validation_size: int, start_time: float
    ) -> None:
        self.state = state
        self.total_steps = recipe.total_steps
        self.start_time = start_time - state.elapsed_seconds  # As if it had never been stopped.
        self.last_save_time = time.monotonic()
        self.earliest_validation_time = 0.0
        batch_count = validation_size / recipe.batch_size
        interval = max(200, 10 * batch_count / recipe.settings.accumulate)
        self.deadline = None
        if minutes := recipe.settings.minutes:
            self.deadline = Deadline(self.start_time + 60 * minutes, batch_count, state.progress)
        else:  # A short run validates ten times, but at most once per epoch.
            interval = min(interval, max(recipe.total_steps / 10, recipe.steps_per_epoch))
        self.validation_interval = math.ceil(interval)  # In steps.

    def advance(self) -> float:
        """Record the end of a step, and return the progress from 0 to 1."""
        if self.deadline:
            return self.deadline.advance()
        return min(self.state.step / self.total_steps, 1.0)

    def is_validation_due(self, progress: float) -> bool:
        """Return whether to validate now. A run shorter than the interval validates at 60%."""
        is_scheduled = self.state.step % self.validation_interval == 0
        return (
            (is_scheduled or (progress > 0.6 and not self.state.history))
            and not (self.deadline and self.deadline.is_ending)
            and time.monotonic() >= self.earliest_validation_time
        )

    def record_validation(self, seconds: float, estimate_seconds: Callable[[], float]) -> None:
        """Record that a validation took `seconds`, to budget for the next.

        The first one includes compilation, so `estimate_seconds` is called for a typical duration.
        """
        now = time.monotonic()
        if self.deadline or now - self.start_time > _UNBUDGETED_SECONDS:
            self.earliest_validation_time = now + seconds * (1 / _VALIDATION_TIME_FRACTION - 1)
        if self.deadline and self.state.progress < 1:
            durations = self.deadline.validation_durations
            durations += [seconds] if durations else [estimate_seconds(), seconds]

    def is_save_due(self) -> bool:
        return time.monotonic() - self.last_save_time > _SAVE_INTERVAL_SECONDS

    def record_save(self) -> None:
        self.last_save_time = time.monotonic()
        self.state.elapsed_seconds = self.last_save_time - self.start_time


@dataclass
class Throughput:
    """The training speed since this object was created."""

    start_time: float = field(default_factory=lambda: time.monotonic())
    image_count: int = 0
    input_wait_seconds: float = 0.0

    def summarize(self) -> dict[str, float]:
        """Return the speed columns of `history.csv`."""
        seconds = time.monotonic() - self.start_time
        return {
            "images_per_second": self.image_count / seconds,
            "input_wait_share": self.input_wait_seconds / seconds,
        }
