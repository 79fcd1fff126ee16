"""Silent faults for blind.py, chosen by a model without sight of the checker.

Each fault is a list of (old, new) text replacements; each `old` occurs exactly once in blind.py.
"""

FAULTS = {
    # The guard against 0/0 floors the union at one pixel, which is wrong for sub-pixel boxes.
    "union_floored_at_one": [
        ("return _divide(inter, union), union", "return inter / np.maximum(union, 1), union"),
    ],
    # CIoU's α is computed from the score that already has the distance penalty.
    "ciou_alpha_from_diou": [
        ("_divide(v, 1 - plain + v)", "_divide(v, 1 - distance + v)"),
        ("plain, distance = iou(a, b), diou(a, b)", "distance = diou(a, b)"),
    ],
    # Relative output is clipped to [0, 1], which moves boxes that overhang the image.
    "convert_clips_relative": [
        (
            "out = out / np.tile(image_size[::-1], 2).astype(F32)",
            "out = np.clip(out / np.tile(image_size[::-1], 2).astype(F32), 0, 1)",
        ),
    ],
    # The search over heads stops at the first match, though two masks may share an anchor.
    "shared_anchor_first_head_only": [
        ("= box, 1, 1\n", "= box, 1, 1\n                break\n"),
    ],
    # The cell is clamped from above only: a centre left of or above the image wraps around.
    "negative_cell_wraps": [
        (
            "np.clip(_centre(box) // stride, 0, last)",
            "np.minimum(_centre(box) // stride, last)",
        ),
    ],
    # The overflow guard caps decoded sizes at the image's, shrinking any box that is larger.
    "decoded_size_capped_at_image": [
        (
            "    return np.concatenate([xy - wh / 2,",
            "    wh = np.minimum(wh, np.array([t.shape[2], t.shape[1]], F32) * stride)\n"
            "    return np.concatenate([xy - wh / 2,",
        ),
    ],
    # Classes are kept apart by a shift of the largest coordinate, too short for negative ones.
    "nms_class_offset_too_short": [
        (
            "    keep = []\n",
            "    boxes = boxes + labels[:, None].astype(F32) * (boxes.max(initial=0) + 1)\n"
            "    keep = []\n",
        ),
        (" & (labels[rest] == labels[top])", ""),
    ],
    # The ignore mask reads the padded array, so whatever a padding row holds can excuse a slot.
    "padding_ignores": [
        (
            "for i, (gt, _) in enumerate(_truths(boxes, labels)):",
            "for i, gt in enumerate(boxes):",
        ),
    ],
    # The ignore mask sees only the first 30 truths, the size of a fixed buffer.
    "ignore_sees_thirty_truths": [
        ("iou(predicted[i], gt)", "iou(predicted[i], gt[:30])"),
    ],
    # A slot is excused only by truths of the class that it predicts.
    "ignore_needs_matching_class": [
        ("for i, (gt, _) in enumerate(", "for i, (gt, gt_classes) in enumerate("),
        (
            "best_iou = iou(predicted[i], gt).max(-1, initial=0)",
            "same = t[i, ..., 5:].argmax(-1).reshape(-1, 1) == gt_classes\n"
            "            best_iou = (iou(predicted[i], gt) * same).max(-1, initial=0)",
        ),
    ],
    # The offset is the centre's fractional part: 0 instead of 1 on the right or bottom edge.
    "offset_by_modulo": [
        ("np.clip(_centre(y) / stride - cells, 0, 1)", "_centre(y) / stride % 1"),
    ],
    # The guard against log(0) floors a truth's sides at one pixel in the size target.
    "size_target_floored_at_one_pixel": [
        (
            "np.log(np.where(positive, _wh(y) / anchors, 1))",
            "np.log(np.maximum(_wh(y), 1) / anchors)",
        ),
    ],
    # A head with no positive in the whole batch is skipped, along with its no-object term.
    "head_without_positives_skipped": [
        (
            "        yield t, target, weight\n",
            "        yield t, target, weight * positive.any()\n",
        ),
    ],
    # The size gradient is taken at the capped logit, so it is too small for a runaway size.
    "size_gradient_at_capped_logit": [
        (
            "output[..., 2:4] = t[..., 2:4]",
            "output[..., 2:4] = np.minimum(t[..., 2:4], MAX_LOG_SCALE)",
        ),
    ],
    # The class gradient takes one label per slot, though the loss counts all that share it.
    "class_gradient_single_label": [
        (
            "        output = _sigmoid(t)\n",
            "        target[..., 5:] = np.eye(spec.num_classes)[target[..., 5:].argmax(-1)]\n"
            "        output = _sigmoid(t)\n",
        ),
    ],
}
