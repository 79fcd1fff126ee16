"""Where each logit is: the named channel ranges of a slot, and the flat list of all slots.

A slot is one anchor in one cell of one head, and predicts one box. The losses see a batch as
(B, S, channels), where the S slots run through the heads in order, and within a head by row, column
and anchor.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from yoloref.validation import Array

# Within the box channels of a coding that predicts a centre and a size.
CENTER_CHANNELS = slice(0, 2)
SIZE_CHANNELS = slice(2, 4)


def build_channel_ranges(**channel_counts: int) -> dict[str, slice]:
    """Return consecutive ranges with the given names and lengths. A range may be empty."""
    stops = zip(channel_counts.items(), accumulate(channel_counts.values()), strict=True)
    return {name: slice(stop - count, stop) for (name, count), stop in stops}


class Head(NamedTuple):
    """One output grid of a detector."""

    stride: int  # The side of a cell, in pixels.
    mask: tuple[int, ...]  # The indices of its anchors in `HeadSpec.anchors`.
    anchors: tuple[tuple[float, float], ...]  # (width, height) in pixels.
    scale_x_y: float  # See `HeadSpec`.


class Slots(NamedTuple):
    """The geometry of some slots, as arrays or tensors that broadcast with each other."""

    head: Any  # (...): the index of the head.
    corner: Any  # (..., 2): x and y of the cell's top left corner, in pixels.
    stride: Any  # (..., 1): the side of the cell, in pixels.
    anchor: Any  # (..., 2): width and height in pixels.
    scale_x_y: Any  # (..., 1): see `HeadSpec`.

    def take(self, indices: Array) -> "Slots":
        """Return the slots at `indices` (P,) of a flat list."""
        return Slots(*(field[indices] for field in self))


class AnchorTable(NamedTuple):
    """The K anchors of all heads, in head order, with what is needed to find their slots."""

    anchor_index: Any  # (K,): the index in `HeadSpec.anchors`.
    stride: Any  # (K, 1): in pixels.
    grid_size: Any  # (K, 2): the column and row counts of the anchor's head.
    first_slot: Any  # (K,): the index of the anchor's slot in cell (0, 0).
    slots_per_cell: Any  # (K,).

    def get_slot_indices(self, cells: Array) -> Array:
        """Return the index (..., K) of each anchor's slot in `cells` (..., K, 2): column, row."""
        cell_index = cells[..., 1] * self.grid_size[:, 0] + cells[..., 0]
        return self.first_slot + cell_index.astype(int) * self.slots_per_cell


def build_head_slots(head_index: int, head: Head, rows: int, cols: int) -> Slots:
    """Return the slots of one head, broadcastable to (rows, cols, anchors)."""
    cells = np.stack(np.meshgrid(np.arange(cols), np.arange(rows)), axis=-1)[:, :, None]
    anchors = np.array(head.anchors)
    return Slots(head_index, cells * head.stride, head.stride, anchors, head.scale_x_y)


@lru_cache(maxsize=32)
def build_grid_layout(
    heads: Sequence[Head], width: int, height: int
) -> tuple[Slots, AnchorTable, list[int]]:
    """Flatten the grids of `heads` for an image of `width` × `height` pixels.

    Returns:
        All S slots; the anchor table; and the index of each head's first slot, followed by S.
    """
    slots, anchors, starts = [], [], [0]
    for head_index, head in enumerate(heads):
        shape = rows, cols, count = height // head.stride, width // head.stride, len(head.mask)
        fields = zip(build_head_slots(head_index, head, rows, cols), (1, 2, 1, 2, 1), strict=True)
        slots.append([np.broadcast_to(field, (*shape, n)).reshape(-1, n) for field, n in fields])
        for offset, anchor_index in enumerate(head.mask):
            anchors.append((anchor_index, [head.stride], (cols, rows), starts[-1] + offset, count))
        starts.append(starts[-1] + rows * cols * count)
    head_indices, *geometry = map(np.concatenate, zip(*slots, strict=True))
    anchor_table = AnchorTable(*map(np.array, zip(*anchors, strict=True)))
    return Slots(head_indices[:, 0], *geometry), anchor_table, starts
