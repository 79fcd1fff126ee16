"""The plots of a training run."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolotf.data.duplicates import select_distinct_images
from yolotf.data.records import ImageSource
from yolotf.plotting.saving import TILE_SIZE, open_figure, save_grid


def draw_training_curves(
    path: Path,
    loss_curve: Sequence[Sequence[float]],
    term_names: Sequence[str],
    history: Sequence[Mapping[str, float]],
) -> None:
    """Plot the training loss and the validation mAP against the epoch.

    Args:
        path: The PNG file to write.
        loss_curve: Rows of the epoch and then each loss term.
        term_names: The name of each loss term.
        history: For each validation, its "epoch", "AP50" and "AP".
    """
    epochs, *terms = np.transpose(loss_curve)
    with open_figure(path, 10, 4) as figure:
        loss_axes, map_axes = figure.subplots(1, 2)
        for name, values in [("total", sum(terms)), *zip(term_names, terms, strict=True)]:
            if np.any(values):
                loss_axes.plot(epochs, values, marker="." if len(epochs) == 1 else "", label=name)
        for name in "AP50", "AP":
            points = np.transpose([(row["epoch"], row[name]) for row in history])
            map_axes.plot(*points, ".-", label=f"m{name}")
        for axes in loss_axes, map_axes:
            axes.legend(frameon=False)
            axes.set_xlim(0)
        loss_axes.set(xlabel="epoch", title="Training loss per image", ylim=0)
        map_axes.set(xlabel="epoch", title="Validation", ylim=(0, 1.02))


def draw_sample_detections(
    path: Path, images: Sequence[ImageSource], detect: Callable[[ImageSource], Any]
) -> None:
    """Draw the `Detections` that `detect` returns for six different scenes among `images`."""
    tiles = [detect(image).draw(image, TILE_SIZE) for image in select_distinct_images(images, 6)]
    save_grid(path, tiles)
