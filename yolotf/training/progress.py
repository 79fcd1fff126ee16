"""Report training progress: a bar on a terminal, and periodic lines in a log."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30


class ProgressReporter:
    """Prints to standard output, unless `is_silent`. `progress` runs from 0 to 1."""

    def __init__(self, is_silent: bool) -> None:
        self.is_silent = is_silent
        layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self.bar = tqdm(total=1.0, bar_format=layout, disable=is_silent or None, leave=False)
        self.last_line_time = time.monotonic()
        self.first_step: tuple[float, float] | None = None  # Its time and its progress.

    def print_line(self, text: str) -> None:
        if not self.is_silent:
            tqdm.write(text)
            sys.stdout.flush()
        self.last_line_time = time.monotonic()

    def report_step(self, progress: float, epoch: float, loss: float) -> None:
        self.first_step = self.first_step or (time.monotonic(), progress)
        if not self.bar.disable:
            self.bar.set_postfix_str(f"epoch {epoch:.1f}, loss {loss:.2f}", refresh=False)
            self.bar.update(max(progress - self.bar.n, 0))
        elif time.monotonic() - self.last_line_time > _LOG_INTERVAL_SECONDS:
            time_left = self._format_time_left(progress)
            self.print_line(f"{progress:4.0%}  epoch {epoch:6.1f}  loss {loss:8.2f}{time_left}")

    def report_validation(self, progress: float, row: Mapping[str, float], is_best: bool) -> None:
        self.print_line(
            f"{progress:4.0%}  epoch {row['epoch']:6.1f}  loss {row['loss']:8.2f}  "
            f"val mAP50 {row['AP50']:.3f}  mAP {row['AP']:.3f}  {row['images_per_second']:.0f} "
            f"images/s{self._format_time_left(progress)}{'  best' * is_best}"
        )

    def _format_time_left(self, progress: float) -> str:
        first_time, first_progress = self.first_step or (0, 1)
        if not first_progress < progress < 1:
            return ""
        seconds = (time.monotonic() - first_time) * (1 - progress) / (progress - first_progress)
        return f"  {tqdm.format_interval(seconds)} left"
