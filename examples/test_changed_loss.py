"""Hold a changed TensorFlow loss to the reference. Run: pytest examples/test_changed_loss.py"""

import dataclasses

import numpy as np
import tensorflow as tf

import yolocheck
import yoloref

bce = tf.nn.sigmoid_cross_entropy_with_logits


def my_loss(raw, y_true, spec):
    """The code under test: YOLOv3's loss, changed to weight the background by one half.

    In your project, import this function instead. It returns the loss of each image, (B,).
    """
    total = 0.0
    for t, y, head in zip(raw, y_true, spec.heads, strict=True):
        xy_min, xy_max, is_assigned, classes = tf.split(y, [2, 2, 1, -1], axis=-1)
        cell = np.indices(y.shape[1:3], np.float32)[::-1].transpose(1, 2, 0)[:, :, None]
        size = tf.where(is_assigned > 0, xy_max - xy_min, head.anchors)
        box = (tf.sigmoid(t[..., :2]) - ((xy_min + xy_max) / 2 / head.stride - cell)) ** 2
        box += (t[..., 2:4] - tf.math.log(size / head.anchors)) ** 2
        # `encode` has already smoothed the class targets, so they are not smoothed again here.
        positive = tf.concat([box, bce(classes, t[..., 5:])], axis=-1)
        objectness = (0.5 + 0.5 * is_assigned) * bce(is_assigned, t[..., 4:5])
        total += tf.reduce_sum(tf.concat([is_assigned * positive, objectness], -1), (1, 2, 3, 4))
    return total


# What the loss is meant to compute, as options of the reference.
CONFIG = dataclasses.replace(
    yoloref.PRESETS["default"],
    noobj_weight=0.5,
    label_smoothing=0.1,
    size_weighting=False,
    ignore_threshold=None,
)
SPEC = yoloref.HeadSpec(
    anchors=[(10, 14), (23, 27), (37, 58), (81, 82)],
    masks=[[2, 3], [0, 1]],
    strides=[32, 16],
    num_classes=3,
)


def test_loss_and_gradient_equal_the_reference():
    """A direct comparison on one batch. It takes a second."""
    image_size = (128, 160)
    boxes = np.float32([[(20, 30, 90, 100), (101, 12, 121, 40)], [(5, 60, 44, 120), (0, 0, 0, 0)]])
    labels = [[2, 0], [1, -1]]  # −1 marks padding.
    rng = np.random.default_rng(0)
    raw = [rng.standard_normal((2, *shape), np.float32) for shape in SPEC.grid_shapes(image_size)]
    y_true = yoloref.encode(boxes, labels, SPEC, image_size, CONFIG)

    tensors = [tf.Variable(grid) for grid in raw]
    with tf.GradientTape() as tape:
        actual = my_loss(tensors, y_true, SPEC)
    expected, expected_gradients = yoloref.loss_and_grad(raw, boxes, labels, SPEC, CONFIG)

    np.testing.assert_allclose(actual, expected.total, rtol=1e-5)
    for pair in zip(tape.gradient(actual, tensors), expected_gradients, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


class Adapter:
    """Tells the checker how to call the loss. See docs/checker.md."""

    FRAMEWORK = "tensorflow"
    DIALECT = CONFIG
    SPECS = (SPEC,)
    loss_from_targets = my_loss


# One test for each law, on generated inputs: empty images, shared slots, saturated logits and more.
test_laws = yolocheck.law_tests(Adapter)
