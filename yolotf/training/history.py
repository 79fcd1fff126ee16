"""The record of a run's losses and validations, and the early stopping that follows from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from yoloref.validation import Array
from yolotf.training.checkpoint import TrainingState

_CURVE_POINT_COUNT = 50


@dataclass
class History:
    """Averages the loss terms into the `history` and the `loss_curve` of `state`."""

    state: TrainingState
    term_names: Sequence[str]
    batches_per_step: int
    recent_terms: list[Array] = field(default_factory=list)  # Since the last point of the curve.

    def record_batch(self, terms: Array) -> None:
        """Add a batch's mean loss `terms` (term count,)."""
        self.recent_terms.append(terms)
        sums = (self.state.loss_sums or 0) + terms / self.batches_per_step
        self.state.loss_sums = sums.tolist()

    def update_curve(self, epoch: float) -> None:
        """Add a point at `epoch`, after each 2% of the run and at its end."""
        state = self.state
        is_due = state.progress * _CURVE_POINT_COUNT >= len(state.loss_curve) + 1
        if self.recent_terms and (is_due or state.progress >= 1):
            state.loss_curve.append([epoch, *np.mean(self.recent_terms, axis=0).tolist()])
            self.recent_terms = []

    def get_mean_losses(self) -> dict[str, float]:
        """Return the total loss and each term, averaged over the steps since the last row."""
        means = np.divide(self.state.loss_sums, self.state.steps_since_validation).tolist()
        return {"loss": sum(means)} | dict(zip(self.term_names, means, strict=True))

    def append_row(self, row: Mapping[str, float]) -> None:
        """Add the `row` of a validation, and start new averages."""
        self.state.history.append(dict(row))
        self.state.loss_sums = []
        self.state.steps_since_validation = 0

    def is_still_improving(self) -> bool:
        """Return whether the last validation's mAP clearly exceeds all earlier ones."""
        *earlier, last = [row["AP"] for row in self.state.history]
        return bool(earlier) and last > max(earlier) + max(0.02, 0.1 * last)


@dataclass
class EarlyStopping:
    """Counts the consecutive rows of the history that do not improve the mAP."""

    state: TrainingState
    max_unimproved_count: int | None  # The setting `patience`.
    will_unfreeze: bool  # If True, validations with a frozen backbone are not counted.

    def record_validation(self) -> bool:
        """Count the last row of the history, and return whether training should stop."""
        state = self.state
        *earlier, last = [row["AP"] for row in state.history]
        is_waiting = self.will_unfreeze and state.is_backbone_frozen
        is_improved = not earlier or last > max(earlier)
        state.unimproved_count = 0 if is_improved or is_waiting else state.unimproved_count + 1
        return state.unimproved_count >= (self.max_unimproved_count or np.inf)
