"""Loss and gradient of a batch of 8 at 416 pixels, beside a plain dense TensorFlow loss."""

import numpy as np
import pytest
from support import build_coco_spec

import yoloref
import yolotf

tf = pytest.importorskip("tensorflow")


def compute_dense_loss(raw, y_true, boxes, spec):
    """The `default` preset, the usual way: dense targets, made beforehand, and masks."""
    bce, total = tf.nn.sigmoid_cross_entropy_with_logits, 0
    for t, y, head in zip(raw, y_true, spec.heads, strict=True):
        t_xy, t_wh, t_obj, t_cls = tf.split(t, [2, 2, 1, -1], -1)
        xy_min, xy_max, is_assigned, classes = tf.split(y, [2, 2, 1, -1], -1)
        cells = np.indices(t.shape[1:3], np.float32)[::-1].transpose(1, 2, 0)[:, :, None]
        size = tf.where(is_assigned > 0, xy_max - xy_min, head.anchors)
        box = (tf.sigmoid(t_xy) - ((xy_min + xy_max) / 2 / head.stride - cells)) ** 2
        box += (t_wh - tf.math.log(size / head.anchors)) ** 2
        total += tf.reduce_sum(
            is_assigned * (2 - tf.reduce_prod(size / 416, -1, keepdims=True)) * box
        )
        total += tf.reduce_sum(is_assigned * bce(classes, t_cls))

        center = ((tf.sigmoid(t_xy) + cells) * head.stride)[..., None, :]
        half = (tf.exp(t_wh) * head.anchors / 2)[..., None, :]
        low, high = tf.split(boxes[:, None, None, None], 2, -1)
        sides = tf.nn.relu(tf.minimum(center + half, high) - tf.maximum(center - half, low))
        intersection = sides[..., 0] * sides[..., 1]
        union = 4 * half[..., 0] * half[..., 1] + tf.reduce_prod(high - low, -1) - intersection
        is_background = tf.cast(
            tf.reduce_max(intersection / union, -1, keepdims=True) <= 0.5, tf.float32
        )
        total += tf.reduce_sum(
            (is_assigned + (1 - is_assigned) * is_background) * bce(is_assigned, t_obj)
        )
    return total


def compile_with_gradient(loss, xla):
    @tf.function(jit_compile=xla, autograph=False)
    def run(raw, *rest):
        with tf.GradientTape() as tape:
            tape.watch(raw)
            total = tf.reduce_sum(loss(raw, *rest))
        return total, tape.gradient(total, raw)

    return run


@pytest.mark.parametrize("contender", ["yoloref", "yolotf", "yolotf XLA", "dense", "dense XLA"])
@pytest.mark.parametrize(("classes", "count"), [(80, 20), (3, 20), (80, 300)])
def test_loss_and_gradient(benchmark, make_boxes, contender, classes, count):
    benchmark.group = f"loss and gradient, {classes} classes, {count} boxes an image"
    spec, rng = build_coco_spec(classes), np.random.default_rng(0)
    raw = [rng.standard_normal((8, *shape), np.float32) for shape in spec.grid_shapes((416, 416))]
    boxes, labels = (
        make_boxes(8 * count)[0].reshape(8, count, 4),
        rng.integers(classes, size=(8, count)),
    )
    expected_values = yoloref.loss(raw, boxes, labels, spec).total.sum()
    if contender == "yoloref":
        benchmark(yoloref.loss_and_grad, raw, boxes, labels, spec)
        return
    if contender.startswith("dense"):
        arguments = raw, yoloref.encode(boxes, labels, spec, (416, 416)), boxes
        run = compile_with_gradient(lambda *a: compute_dense_loss(*a, spec), "XLA" in contender)
    else:
        arguments = raw, boxes, labels
        run = compile_with_gradient(lambda *a: yolotf.loss(*a, spec).total, "XLA" in contender)
    arguments = tf.nest.map_structure(tf.constant, arguments)
    assert float(run(*arguments)[0]) == pytest.approx(expected_values, rel=1e-4)
    benchmark(run, *arguments)
