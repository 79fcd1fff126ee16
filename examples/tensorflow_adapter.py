"""An adapter for TensorFlow code. Check it with: python -m yolocheck examples/tensorflow_adapter.py

In your own adapter, import the code under test in place of `head_loss`.
"""

import tensorflow as tf

from yolocheck import awkward

bce = tf.nn.sigmoid_cross_entropy_with_logits


def head_loss(y_true, output, anchors):
    """The code under test: a Keras-style loss for one head, all in fractions of the image."""
    t = tf.reshape(output, tf.shape(y_true))
    rows, cols = y_true.shape[1:3]
    cells = tf.cast(tf.stack(tf.meshgrid(tf.range(cols), tf.range(rows)), -1), tf.float32)
    held = y_true[..., 4]
    size = tf.where(held[..., None] > 0, y_true[..., 2:4], anchors)
    offset = y_true[..., :2] * [cols, rows] - cells[:, :, None]
    box = (tf.sigmoid(t[..., :2]) - offset) ** 2 + (t[..., 2:4] - tf.math.log(size / anchors)) ** 2
    cost = (2 - size[..., 0] * size[..., 1]) * tf.reduce_sum(box, -1)
    cost += tf.reduce_sum(bce(y_true[..., 5:], t[..., 5:]), -1)
    return tf.reduce_sum(held * cost + bce(held, t[..., 4]), (1, 2, 3))


# The adapter. Leave it eager: the checker compiles it itself, a few times, to compare the modes.
FRAMEWORK = "tensorflow"
LIMITS = {"two_heads"}
# With few shapes, code that is already a tf.function is traced only a few times.
IMAGE_SIZES = [(128, 128), (64, 96)]


def loss_from_targets(raw, y_true, spec):
    height, width = size = awkward.image_size(raw, spec)
    return sum(
        head_loss(
            tf.constant(awkward.relative_targets(y, size, "cxcywh")),
            awkward.channels_last(grid),
            tf.constant(head.anchors) / [width, height],
        )
        for grid, y, head in zip(raw, y_true, spec.heads, strict=True)
    )
