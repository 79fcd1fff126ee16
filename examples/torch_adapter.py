"""An adapter for PyTorch code. Check it with: python -m yolocheck examples/torch_adapter.py

In your own adapter, import the code under test in place of `yolo_loss`.
"""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from yolocheck import awkward


def yolo_loss(outputs, targets, anchors, masks):
    """The code under test: channels-first heads, rows of relative boxes, and square images."""
    sizes = targets[:, None, 4:]
    shared = torch.minimum(sizes, anchors).prod(-1)
    best = (shared / (sizes.prod(-1) + anchors.prod(-1) - shared)).argmax(1)
    total = 0
    for output, mask in zip(outputs, masks, strict=True):
        batch, _, grid, _ = output.shape
        t = output.view(batch, len(mask), -1, grid, grid).permute(0, 1, 3, 4, 2)
        y = torch.zeros_like(t)
        for row, anchor in zip(targets, best.tolist(), strict=True):
            if anchor in mask and row[4:].min() > 0:
                cell = (row[2:4] * grid).floor().clamp(0, grid - 1)
                slot = y[int(row[0]), mask.index(anchor), int(cell[1]), int(cell[0])]
                slot[:2] = (row[2:4] * grid - cell).clamp(0, 1)
                slot[2:4] = (row[4:] / anchors[anchor]).log()
                slot[4] = slot[5 + int(row[1])] = 1
        p, q = t[y[..., 4] > 0], y[y[..., 4] > 0]
        total += 5 * ((p[:, :2].sigmoid() - q[:, :2]) ** 2).sum()
        total += 5 * ((p[:, 2:4] - q[:, 2:4]) ** 2).sum()
        total += bce(p[:, 5:], q[:, 5:], reduction="sum")
        total += bce(t[..., 4], y[..., 4], reduction="sum")
    return total / batch


# The adapter. With a framework named, `raw` arrives as tensors, and gradients are checked too.
FRAMEWORK = "torch"
LIMITS = {"square", "no_odd_masks"}  # What the code does not claim to handle.


def loss(raw, boxes, labels, spec):
    size = awkward.image_size(raw, spec)
    outputs = [awkward.channels_first(grid) for grid in raw]
    targets = torch.from_numpy(awkward.target_rows(boxes, labels, size))
    return yolo_loss(outputs, targets, torch.tensor(spec.anchors) / size[0], spec.masks)
