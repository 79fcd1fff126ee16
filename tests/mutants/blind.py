"""A correct float32 NumPy port of YOLOv3, written without sight of the checker.

It is the adapter into which blind_faults.py plants its faults.
"""

import numpy as np

DTYPES = ["float32"]
DIALECT = "darknet"

F32 = np.float32
IGNORE_THRESH = 0.7
MAX_LOG_SCALE = 30.0  # Keeps the areas of decoded boxes within float32.


def _sigmoid(t):
    e = np.exp(-np.abs(t))
    return np.where(t >= 0, 1, e) / (1 + e)


def _bce(t, y):
    return np.maximum(t, 0) - t * y + np.log1p(np.exp(-np.abs(t)))


def _divide(top, bottom):
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)


def _wh(boxes):
    return boxes[..., 2:4] - boxes[..., :2]


def _centre(boxes):
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def _pairs(a, b):
    return np.asarray(a, F32).reshape(-1, 1, 4), np.asarray(b, F32).reshape(1, -1, 4)


def _overlap(a, b):
    """IoU and union of boxes that broadcast against each other."""
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    inter = np.maximum(sides, 0).prod(-1)
    union = _wh(a).prod(-1) + _wh(b).prod(-1) - inter
    return _divide(inter, union), union


def _enclosing(a, b):
    return np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2])


def iou(a, b):
    return _overlap(*_pairs(a, b))[0]


def giou(a, b):
    a, b = _pairs(a, b)
    score, union = _overlap(a, b)
    hull = _enclosing(a, b).prod(-1)
    return score - _divide(hull - union, hull)


def diou(a, b):
    a, b = _pairs(a, b)
    shift = ((a - b)[..., :2] + (a - b)[..., 2:]) / 2
    return _overlap(a, b)[0] - _divide((shift**2).sum(-1), (_enclosing(a, b) ** 2).sum(-1))


def ciou(a, b):
    plain, distance = iou(a, b), diou(a, b)
    first, second = (np.arctan2(_wh(box)[..., 0], _wh(box)[..., 1]) for box in _pairs(a, b))
    v = 4 / np.pi**2 * (first - second) ** 2
    alpha = _divide(v, 1 - plain + v)
    return distance - alpha * v


def convert(boxes, source, target, image_size=None):
    boxes = np.asarray(boxes, F32)
    if source.startswith("rel_"):
        boxes = boxes * np.tile(image_size[::-1], 2).astype(F32)
    source, form = source.removeprefix("rel_"), target.removeprefix("rel_")
    size = _wh(boxes) if source == "xyxy" else boxes[..., 2:]
    low = boxes[..., :2] - size / 2 if source == "cxcywh" else boxes[..., :2]
    high = boxes[..., 2:] if source == "xyxy" else low + size
    parts = {"xyxy": (low, high), "xywh": (low, size), "cxcywh": (low + size / 2, size)}
    out = np.concatenate(parts[form], -1)
    if target.startswith("rel_"):
        out = out / np.tile(image_size[::-1], 2).astype(F32)
    return out


def _truths(boxes, labels):
    """For each image, the boxes and labels that are neither padding nor empty."""
    for rows, classes in zip(np.asarray(boxes, F32), np.asarray(labels), strict=True):
        real = classes >= 0
        rows, classes = rows[real], classes[real]
        solid = (_wh(rows) > 0).all(-1)
        yield rows[solid], classes[solid]


def _best_anchors(sizes, spec):
    candidates = np.unique(np.concatenate(spec.masks))
    priors = np.asarray(spec.anchors, F32)[candidates]
    common = np.minimum(sizes[:, None], priors).prod(-1)
    fit = common / (sizes.prod(-1)[:, None] + priors.prod(-1) - common)
    return candidates[fit.argmax(-1)]


def encode(boxes, labels, spec, image_size):
    height, width = image_size
    grids = [
        np.zeros((len(boxes), height // s, width // s, len(mask), 5 + spec.num_classes), F32)
        for mask, s in zip(spec.masks, spec.strides, strict=True)
    ]
    for image, (truth, classes) in enumerate(_truths(boxes, labels)):
        best = _best_anchors(_wh(truth), spec)
        for box, label, anchor in zip(truth, classes, best, strict=True):
            for grid, mask, stride in zip(grids, spec.masks, spec.strides, strict=True):
                if anchor not in mask:
                    continue
                last = np.array([grid.shape[2], grid.shape[1]]) - 1
                col, row = np.clip(_centre(box) // stride, 0, last).astype(int)
                slot = grid[image, row, col, list(mask).index(anchor)]
                slot[:4], slot[4], slot[5 + label] = box, 1, 1
    return grids


def _heads(raw, spec):
    """For each head: logits, the (col, row) of each cell, anchors and stride."""
    for t, mask, stride in zip(raw, spec.masks, spec.strides, strict=True):
        t = np.asarray(t, F32)
        cells = np.stack(np.meshgrid(np.arange(t.shape[2]), np.arange(t.shape[1])), -1)
        yield t, cells[:, :, None].astype(F32), np.asarray(spec.anchors, F32)[list(mask)], stride


def _predicted_boxes(t, cells, anchors, stride):
    xy = (_sigmoid(t[..., :2]) + cells) * stride
    wh = np.exp(np.minimum(t[..., 2:4], MAX_LOG_SCALE)) * anchors
    return np.concatenate([xy - wh / 2, xy + wh / 2], -1)


def decode(raw, spec):
    return [
        np.concatenate([_predicted_boxes(t, *layout), _sigmoid(t[..., 4:])], -1)
        for t, *layout in _heads(raw, spec)
    ]


def nms(boxes, scores, iou_threshold, labels=None):
    boxes = np.asarray(boxes, F32).reshape(-1, 4)
    labels = np.zeros(len(boxes), int) if labels is None else np.asarray(labels)
    order = np.argsort(-np.asarray(scores, F32), kind="stable")
    keep = []
    while len(order):
        top, rest = order[0], order[1:]
        keep.append(top)
        clash = (iou(boxes[top], boxes[rest])[0] > iou_threshold) & (labels[rest] == labels[top])
        order = rest[~clash]
    return np.array(keep, int)


def _deltas(raw, boxes, labels, spec):
    """For each head: logits, and the target and weight of every one of them."""
    height, width = (n * spec.strides[0] for n in np.shape(raw[0])[1:3])
    y_true = encode(boxes, labels, spec, (height, width))
    for y, (t, cells, anchors, stride) in zip(y_true, _heads(raw, spec), strict=True):
        positive = y[..., 4:5] > 0
        predicted = _predicted_boxes(t, cells, anchors, stride)
        ignored = np.zeros(positive.shape, bool)
        for i, (gt, _) in enumerate(_truths(boxes, labels)):
            best_iou = iou(predicted[i], gt).max(-1, initial=0)
            ignored[i] = best_iou.reshape(ignored.shape[1:]) > IGNORE_THRESH
        target, weight = y.copy(), np.zeros_like(y)
        target[..., :2] = np.clip(_centre(y) / stride - cells, 0, 1)
        target[..., 2:4] = np.log(np.where(positive, _wh(y) / anchors, 1))
        scale = np.maximum(2 - _wh(y).prod(-1, keepdims=True) / (width * height), 0)
        weight[..., :4] = positive * scale
        weight[..., 4:5] = positive | ~ignored
        weight[..., 5:] = positive
        yield t, target, weight


def loss(raw, boxes, labels, spec):
    total = np.zeros(len(raw[0]), F32)
    for t, target, weight in _deltas(raw, boxes, labels, spec):
        cost = _bce(t, target)
        cost[..., 2:4] = (t[..., 2:4] - target[..., 2:4]) ** 2 / 2
        total += (weight * cost).sum((1, 2, 3, 4))
    return total


def loss_grad(raw, boxes, labels, spec):
    grads = []
    for t, target, weight in _deltas(raw, boxes, labels, spec):
        output = _sigmoid(t)
        output[..., 2:4] = t[..., 2:4]
        grads.append(weight * (output - target))
    return grads
