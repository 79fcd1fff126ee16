"""The TensorFlow graph of an export: the network, box decoding, and optionally NMS."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from yolotf.inference.export_metadata import NMS_LIMIT, EmbeddedNms, ExportMetadata
from yolotf.inference.runtimes import OUTPUT_NAMES
from yolotf.ops import decoding
from yolotf.runtime.backend import Tensor
from yolotf.runtime.step import normalize_pixels

_CLASS_GRID_WIDTH = 16


class ExportGraph(NamedTuple):
    """A `tf.function` from uint8 "images" to named outputs, and the Keras variables it reads."""

    function: Any
    variables: Sequence[Any]


def build_export_graph(network: Any, metadata: ExportMetadata) -> ExportGraph:
    """Return the graph of `network` with the input shape and the NMS that `metadata` specifies."""
    import tensorflow as tf

    from yolotf.runtime.on_tensorflow import use_fused_kernels

    def detect(images: Tensor) -> dict[str, Tensor]:
        with use_fused_kernels(network):
            raw = network(normalize_pixels(images), training=False)
        outputs: Sequence[Tensor] = decoding.decode_detections(raw, network.spec)
        if metadata.nms:
            outputs = _apply_nms(outputs[0][0], outputs[1][0], metadata.nms)
        return dict(zip(OUTPUT_NAMES, outputs, strict=False))

    batch_size = 1 if metadata.shape or metadata.nms else None
    height, width = metadata.shape or (None, None)
    signature = [tf.TensorSpec((batch_size, height, width, 3), tf.uint8, "images")]
    return ExportGraph(tf.function(detect, signature, autograph=False), network.variables)


def _apply_nms(boxes: Tensor, class_scores: Tensor, nms: EmbeddedNms) -> list[Tensor]:
    """From boxes (S, 4) and scores (S, C), return boxes (1, N, 4), scores and labels (1, N)."""
    import tensorflow as tf

    scores = tf.reduce_max(class_scores, axis=1)
    labels = tf.argmax(class_scores, axis=1, output_type=tf.int32)
    # One NMS call handles all classes if each has its own unit square. A 2-D grid of squares
    # keeps the coordinates small, and so precise in float32.
    minimum = tf.reduce_min(boxes)
    normalized = (boxes - minimum) / (tf.reduce_max(boxes) - minimum + 1)
    offsets = tf.stack([labels % _CLASS_GRID_WIDTH, labels // _CLASS_GRID_WIDTH] * 2, axis=1)
    indices, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=normalized + tf.cast(offsets, tf.float32),
        scores=scores,
        max_output_size=NMS_LIMIT,
        iou_threshold=nms.iou,
        score_threshold=nms.score,
        pad_to_max_output_size=True,  # LiteRT pads even when this is False.
    )
    return [tf.gather(output, indices[:count])[None] for output in (boxes, scores, labels)]
