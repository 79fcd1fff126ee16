"""An adapter for NumPy code. Check it with: python -m yolocheck examples/numpy_adapter.py

In your own adapter, import the code under test in place of the first two functions. They have a
fault on purpose, so that the report has something to say: see if you can spot it first.
"""

import numpy as np

import yoloref
from yolocheck import awkward


def bce(logits, targets):
    return np.logaddexp(0, logits) - logits * targets


def head_loss(t, y, decoded, truths, anchors, stride):
    """The code under test: one head, with targets as fractions of the image."""
    grid = np.array(t.shape[2:0:-1])
    cells = np.stack(np.meshgrid(*map(np.arange, grid)), -1)[:, :, None]
    held = y[..., 4]
    size = np.where(held[..., None] > 0, y[..., 2:4], 1)
    xy = bce(t[..., :2], np.clip(y[..., :2] * grid - cells, 0, 1)).sum(-1)
    wh = ((t[..., 2:4] - np.log(size * grid * stride / anchors)) ** 2).sum(-1)
    cls = bce(t[..., 5:], y[..., 5:]).sum(-1)
    best = yoloref.iou(decoded.reshape(-1, 4), np.concatenate(truths)).max(-1, initial=0)
    background = (1 - held) * (best.reshape(held.shape) <= 0.6)
    cost = held * ((2 - size.prod(-1)) * (xy + wh / 2) + cls)
    return (cost + (held + 0.5 * background) * bce(t[..., 4], held)).sum((1, 2, 3))


# The adapter. `loss_from_targets` is for code that takes grids, `loss` for code that takes boxes.
def loss_from_targets(raw, y_true, spec):
    size, total = awkward.image_size(raw, spec), 0
    for t, y, decoded, head in zip(raw, y_true, yoloref.decode(raw, spec), spec.heads, strict=True):
        truths = [image[image[..., 4] > 0, :4] for image in y]
        targets = awkward.relative_targets(y, size, "cxcywh")
        total += head_loss(t, targets, decoded[..., :4], truths, head.anchors, head.stride)
    return total.mean()  # One number for the batch, or one for each image.
