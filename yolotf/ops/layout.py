"""The flat list of slots, as in `yoloref.layout`, for grids whose size may be symbolic."""

from collections.abc import Sequence

from yoloref.layout import AnchorTable, Head, Slots
from yolotf.runtime.backend import Tensor, ops


def build_head_slots(head_index: int, head: Head, rows: Tensor, cols: Tensor) -> Slots:
    """Return the slots of one head, broadcastable to (rows, cols, anchors)."""
    x, y = (ops.cast(ops.arange(count), "float32") for count in (cols, rows))
    cells = ops.stack(ops.meshgrid(x, y), axis=-1)[:, :, None]
    anchors = ops.array(head.anchors, "float32")
    return Slots(head_index, cells * head.stride, float(head.stride), anchors, head.scale_x_y)


def build_grid_layout(
    heads: Sequence[Head], grids: Sequence[Tensor]
) -> tuple[Slots, AnchorTable, list[Tensor]]:
    """Flatten the `grids` (B, rows, cols, anchors, channels) of `heads`.

    Returns:
        All S slots; the anchor table; and the index of each head's first slot, followed by S.
    """
    slots, anchors, starts = [], [], [0]
    for head_index, (head, grid) in enumerate(zip(heads, grids, strict=True)):
        rows, cols, count = ops.shape(grid)[1:4]
        fields = zip(build_head_slots(head_index, head, rows, cols), (1, 2, 1, 2, 1), strict=True)
        zeros = {n: ops.zeros((rows, cols, count, n), "float32") for n in (1, 2)}
        slots.append([ops.reshape(zeros[n] + field, (-1, n)) for field, n in fields])
        for offset, anchor_index in enumerate(head.mask):
            anchors.append((anchor_index, [head.stride], [cols, rows], starts[-1] + offset, count))
        starts.append(starts[-1] + rows * cols * count)
    head_indices, *geometry = (ops.concatenate(list(field)) for field in zip(*slots, strict=True))
    anchor_table = AnchorTable(*(ops.array(list(f), "int32") for f in zip(*anchors, strict=True)))
    return Slots(ops.cast(head_indices[:, 0], "int32"), *geometry), anchor_table, starts


def get_slot_indices(anchors: AnchorTable, cells: Tensor) -> Tensor:
    """Return the index (..., K) of each anchor's slot in `cells` (..., K, 2): column, row."""
    cell_index = cells[..., 1] * anchors.grid_size[:, 0] + cells[..., 0]
    return anchors.first_slot + cell_index * anchors.slots_per_cell
