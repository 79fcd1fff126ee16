"""The checkpoint file: the network, the optimiser's variables and the training state."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yoloref.validation import Array
from yolotf.errors import CheckFailed, InputError, require_supported_format, translate_parse_errors
from yolotf.output import write_atomically

FORMAT = 4
# The keys of formats 1 to 3 that `TrainingState` names differently.
_RENAMED_KEYS = {
    "data": "label_digest",
    "examples": "split_keys",
    "share": "progress",
    "seconds": "elapsed_seconds",
    "thawed_at": "unfrozen_at",
    "sums": "loss_sums",
    "summed": "steps_since_validation",
    "rows": "history",
    "curve": "loss_curve",
    "best": "best_metrics",
    "stale": "unimproved_count",
}
# Format 1 did not store its loss, because there was only this one.
_FORMAT_1_LOSS = {"xy_weight": 0, "wh_weight": 0, "iou_loss": "ciou", "iou_weight": 3}
_FORMAT_1_LOSS |= {"size_weighting": False, "obj_target": "iou", "ignore_threshold": None}
_FORMAT_1_LOSS |= {"anchor_ratio": 2, "neighbor_cells": True}


@dataclass
class TrainingState:
    """What a run needs besides weights to resume exactly. The field names are stored keys."""

    # What the run trains on. Format 1 has no `split_keys` or `trained_on`.
    label_digest: str
    split_keys: dict[str, list[str]] = field(default_factory=dict)  # A key for each example.
    trained_on: list[str] = field(default_factory=list)  # Image hashes, for the model metadata.
    loss: dict[str, Any] = field(default_factory=dict)  # The loss config, not a preset's name.
    intensity_range: Sequence[float] | None = None  # As in the model metadata.
    classes: list[str] = field(default_factory=list)
    # True for a run that began in format 1 to 3. It trains ignore regions and crowds as
    # background, and its labels were read by earlier readers.
    has_legacy_labels: bool = False
    # The position in the schedule.
    step: int = 0  # Completed updates.
    progress: float = 0.0  # From 0 to 1; 1 when the run has finished.
    elapsed_seconds: float = 0.0
    unfrozen_at: float | None = None  # The progress when the backbone began to train, if it has.
    # `History`.
    loss_sums: list[float] = field(default_factory=list)  # Of each term, since the last validation.
    steps_since_validation: int = 0
    history: list[dict[str, float]] = field(default_factory=list)  # A row for each validation.
    loss_curve: list[list[float]] = field(default_factory=list)  # Rows of [epoch, *terms].
    # The model in `best.keras`.
    best_metrics: dict[str, Any] = field(default_factory=dict)
    best_step: int = 0
    # `EarlyStopping`.
    unimproved_count: int = 0  # Validations in a row without a higher mAP.

    @property
    def is_backbone_frozen(self) -> bool:
        return self.unfrozen_at is None


class Checkpoint(NamedTuple):
    """The content of a checkpoint file."""

    state: TrainingState
    network_config: dict[str, Any]  # As Keras serialises it.
    weights: list[Array]
    optimizer_values: list[Array]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replace the file `path` atomically, or raise `CheckFailed` if a weight is not finite."""
    state, config, weights, optimizer_values = checkpoint
    if not all(np.isfinite(array).all() for array in weights):
        raise CheckFailed(f"a weight is not finite at step {state.step}; {path} was not changed")
    header = {"format": FORMAT, "state": asdict(state), "network": config, "weights": len(weights)}
    header_bytes = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, header_bytes, *weights, *optimizer_values)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read the file `path`, of this or an earlier format. No code in it is run."""
    with translate_parse_errors(path, "damaged"), np.load(path, allow_pickle=False) as file:
        header_bytes, *arrays = (file[f"arr_{i}"] for i in range(len(file.files)))
        header = json.loads(header_bytes.tobytes())
        require_supported_format(header["format"], FORMAT, path)
        values = header["state"]
        if header["format"] < 4:
            values = {_RENAMED_KEYS.get(key, key): value for key, value in values.items()}
            values = {"loss": _FORMAT_1_LOSS, "has_legacy_labels": True} | values
        count = header["weights"]
        state = TrainingState(**values)
        return Checkpoint(state, header["network"], arrays[:count], arrays[count:])


def restore_variables(variables: Sequence[Any], values: Sequence[Array]) -> None:
    """Assign a checkpoint's `values` to Keras `variables` of the same shapes."""
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        raise InputError("the shapes in the checkpoint do not match the run's settings")
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
