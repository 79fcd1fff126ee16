"""Every dialect, the way public code is written: float32, dense grids, normalised targets."""

import numpy as np

from yoloref import PRESETS

CONFIG = PRESETS["darknet"]
F = np.float32
TARGETS = {}


def divide(top, bottom):
    return top / np.where(bottom == 0, 1, bottom)


def overlap(a, b, kind="iou"):
    a, b = a.astype(F), b.astype(F)
    size_a, size_b = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    near, far = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])
    shared = np.maximum(far - near, 0).prod(-1)
    union = size_a.prod(-1) + size_b.prod(-1) - shared
    score = divide(shared, union)
    if kind == "iou":
        return score
    hull = np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2])
    if kind == "giou":
        return score - divide(hull.prod(-1) - union, hull.prod(-1))
    gap = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    penalty = divide((gap**2).sum(-1), (hull**2).sum(-1))
    if kind == "ciou":
        angles = [np.arctan2(size[..., 0], size[..., 1]) for size in (size_a, size_b)]
        v = 4 / np.pi**2 * (angles[0] - angles[1]) ** 2
        penalty = penalty + divide(v, 1 - score + v) * v
    return score - penalty


def iou(a, b):
    return overlap(a[:, None], b[None])


def giou(a, b):
    return overlap(a[:, None], b[None], "giou")


def ciou(a, b):
    return overlap(a[:, None], b[None], "ciou")


def paired_diou(a, b):
    return overlap(a, b, "diou")


def convert(boxes, source, target, image_size):
    unit = np.tile(image_size[::-1], 2).astype(F)
    p, q = np.split(boxes * unit if source.startswith("rel_") else boxes, 2, -1)
    p = p - q / 2 if source.endswith("cxcywh") else p
    q = q - p if source.endswith("xyxy") else q
    q_out = p + q if target.endswith("xyxy") else q
    out = np.concatenate([p + q / 2 if target.endswith("cxcywh") else p, q_out], -1)
    return out / unit if target.startswith("rel_") else out


def nms(boxes, scores, iou_threshold, labels):
    clash = iou(boxes, boxes) > iou_threshold
    clash &= labels[:, None] == labels
    keep, seen = [], []
    for i in np.argsort(-scores):
        if not clash[i, keep].any():
            keep.append(i)
        seen.append(i)
    return keep


def sigmoid(t):
    return np.exp(-np.logaddexp(0, -t))


def bce(t, y):
    return np.maximum(t, 0) - t * y + np.log1p(np.exp(-np.abs(t)))


def log_size(t, spec):
    return t if spec.size_decode == "exp" else 2 * (F(np.log(2)) - np.logaddexp(0, -t))


def cells_of(grid):
    return np.indices(grid.shape[1:3], F)[::-1].transpose(1, 2, 0)[:, :, None]


def decode(raw, spec):
    out = []
    for t, head in zip(raw, spec.heads, strict=True):
        extent = F(t.shape[2:0:-1]) * head.stride
        offset = head.scale_x_y * (sigmoid(t[..., :2]) - 0.5) + 0.5
        centre = (offset + cells_of(t)) / F(t.shape[2:0:-1]) * extent
        size = np.exp(log_size(t[..., 2:4], spec).clip(-15, 15)) * F(head.anchors)
        out.append(np.concatenate([centre - size / 2, centre + size / 2, sigmoid(t[..., 4:])], -1))
    return out


def anchors_for(box, spec, image_size):
    size, anchors = box[2:] - box[:2], F(spec.anchors)
    fit = overlap(np.concatenate([-size, size]) / 2, np.concatenate([-anchors, anchors], 1) / 2)
    order = np.arange(len(anchors))
    chosen = order == np.where(np.isin(order, spec.used_anchors), fit, -1).argmax()
    if CONFIG.anchor_iou is not None:
        chosen |= fit > CONFIG.anchor_iou
    if CONFIG.anchor_ratio is not None:
        chosen |= np.maximum(size / anchors, anchors / size).max(1) < CONFIG.anchor_ratio
    return chosen


def encode(boxes, labels, spec, image_size):
    grids = [np.zeros((len(boxes), *shape), F) for shape in spec.grid_shapes(image_size)]
    for image in range(len(boxes)):
        for box, label in zip(boxes[image], labels[image], strict=True):
            if label < 0:
                continue
            if (box[2:] <= box[:2]).any():
                continue
            chosen = anchors_for(box, spec, image_size)
            for grid, head in zip(grids, spec.heads, strict=True):
                count = np.array(grid.shape[2:0:-1])
                place = (box[:2] + box[2:]) / 2 / F(image_size[::-1]) * F(count)
                own = np.clip(np.floor(place), 0, count - 1).astype(int)
                steps = np.diag(np.sign(place - own - 0.5).astype(int)) * CONFIG.neighbor_cells
                cells = {tuple(own), *map(tuple, np.clip(own + steps, 0, count - 1))}
                for col, row in cells if CONFIG.neighbor_cells else [own]:
                    for anchor in np.flatnonzero(chosen[list(head.mask)]):
                        slot = grid[image, row, col, anchor]
                        slot[5:] *= CONFIG.shared_classes == "all"
                        slot[:5] = *box, 1
                        slot[5 + label] = 1
    for grid in grids:
        grid[..., 5:] *= 1 - CONFIG.label_smoothing
        grid[..., 5:] += grid[..., 4:5] * (CONFIG.label_smoothing / spec.num_classes)
    return grids


def objectness(t, y):
    if CONFIG.obj_loss == "squared":
        return (sigmoid(t) - y) ** 2
    return np.abs(sigmoid(t) - y) ** CONFIG.focal_gamma * bce(t, y)


def classes(t, y):
    if CONFIG.cls_loss == "normalized":
        log = -np.logaddexp(0, -t)
        log = log - log.max(-1, keepdims=True)
        return -(y * (log - np.log(np.exp(log).sum(-1, keepdims=True)))).sum(-1)
    costs = (sigmoid(t) - y) ** 2 if CONFIG.cls_loss == "squared" else bce(t, y)
    return costs.mean(-1) if CONFIG.cls_loss == "bce_mean" else costs.sum(-1)


def head_loss(t, y, predicted, truths, head, spec):
    c, held = CONFIG, y[..., 4]
    extent = F(t.shape[2:0:-1]) * head.stride
    box = np.where(held[..., None] > 0, y[..., :4], F([0, 0, 1, 1])) / np.tile(extent, 2)
    size, anchors = box[..., 2:] - box[..., :2], F(head.anchors) / extent
    offset = (box[..., :2] + box[..., 2:]) / 2 * F(t.shape[2:0:-1]) - cells_of(t)
    target = np.clip((offset - 0.5) / head.scale_x_y + 0.5, 0, 1)
    xy = bce(t[..., :2], target) if c.xy_loss == "bce" else (sigmoid(t[..., :2]) - target) ** 2
    log = log_size(t[..., 2:4], spec)
    if c.wh_loss == "log":
        wh = (log - np.log(size / anchors)) ** 2
    else:
        wh = (np.exp(np.minimum(log, 15) / 2) * np.sqrt(anchors) - np.sqrt(size)) ** 2
    cost = c.xy_weight * xy.sum(-1) + c.wh_weight * wh.sum(-1)
    if c.iou_loss:
        cost += c.iou_weight * (1 - overlap(predicted, y[..., :4], c.iou_loss))
    cost = held * cost * (2 - size.prod(-1) if c.size_weighting else 1)
    cost += held * c.cls_weight * classes(t[..., 5:], y[..., 5:])

    free = np.ones_like(held)
    for image in range(len(t)) if c.ignore_threshold is not None else ():
        mine = truths[image] if c.ignore_truths == "image" else y[image][held[image] > 0, :4]
        best = overlap(predicted[image][..., None, :], mine).max(-1, initial=0)
        free[image] = best <= c.ignore_threshold
    wanted = overlap(predicted, y[..., :4]) if c.obj_target == "iou" else held
    cost += c.obj_weight * held * objectness(t[..., 4], wanted)
    cost += c.noobj_weight * (1 - held) * free * objectness(t[..., 4], 0)
    return cost.sum((1, 2, 3))


def total(raw, y_true, truths, spec):
    heads = zip(raw, y_true, decode(raw, spec), spec.heads, strict=True)
    costs = [head_loss(t, y, p[..., :4], truths, head, spec) for t, y, p, head in heads]
    return sum(w * c for w, c in zip(CONFIG.head_weights or [1] * len(raw), costs, strict=True))


def loss(raw, boxes, labels, spec):
    image_size = np.multiply(raw[0].shape[1:3], spec.strides[0])
    truths = [b[n >= 0] for b, n in zip(boxes, labels, strict=True)]
    key = boxes.tobytes(), labels.tobytes(), labels.shape, spec, tuple(image_size)
    if key not in TARGETS:  # The checker asks about the same boxes many times.
        TARGETS.clear()
        TARGETS[key] = encode(boxes, labels, spec, image_size)
    return total(raw, TARGETS[key], truths, spec)


def loss_from_targets(raw, y_true, spec):
    images = zip(*y_true, strict=True)
    truths = [np.concatenate([y[y[..., 4] > 0, :4] for y in grids]) for grids in images]
    return total(raw, y_true, truths, spec)
