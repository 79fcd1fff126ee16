"""An adapter for JAX code. Check it with: python -m yolocheck examples/jax_adapter.py

In your own adapter, import the code under test in place of `head_loss`.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

from yoloref import PRESETS, HeadSpec


def bce(logits, targets):
    return jax.nn.softplus(logits) - logits * targets


@partial(jax.jit, static_argnames="head")
def head_loss(t, y, head):
    """The code under test: one head, with targets in pixels."""
    rows, cols = t.shape[1:3]
    cells = jnp.stack(jnp.meshgrid(jnp.arange(cols), jnp.arange(rows)), -1)[:, :, None]
    held, anchors = y[..., 4], jnp.array(head.anchors)
    size = jnp.where(held[..., None] > 0, y[..., 2:4] - y[..., :2], anchors)
    offset = (y[..., :2] + y[..., 2:4]) / 2 / head.stride - cells
    box = bce(t[..., :2], offset) + (t[..., 2:4] - jnp.log(size / anchors)) ** 2 / 2
    cost = (2 - size.prod(-1) / (rows * cols * head.stride**2)) * box.sum(-1)
    cost += bce(t[..., 5:], y[..., 5:]).sum(-1)
    return (jnp.where(held > 0, cost, 0) + bce(t[..., 4], held)).sum((1, 2, 3))


# The adapter. JAX compiles each shape anew, so keep to one spec and a few sizes.
FRAMEWORK = "jax"
SPECS = [HeadSpec([(10, 14), (23, 27), (37, 58), (81, 82)], [[2, 3], [0, 1]], [32, 16], 3)]
IMAGE_SIZES = [(128, 128), (96, 160)]
# Hold it to a dialect: any difference is then a fault.
DIALECT = dataclasses.replace(PRESETS["darknet"], ignore_threshold=None)


def loss_from_targets(raw, y_true, spec):
    return sum(head_loss(t, y, head) for t, y, head in zip(raw, y_true, spec.heads, strict=True))
