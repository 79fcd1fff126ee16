"""The output tensors of the probe model: the candidates, coded and arranged as in an export."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from yolocheck.probe.candidates import SENTINELS, Candidate
from yolocheck.probe.graph import Tensor, concatenate
from yolocheck.probe.layouts import (
    BIN_COUNT,
    LAYOUTS,
    STRIDES,
    ModelSpec,
    OutputSpec,
    build_slot_table,
)
from yoloref.validation import Array

MAX_LOGIT = 11.5  # The magnitude of the logit of a probability of 0 or 1.
_MIN_PROBABILITY = float(np.exp(-MAX_LOGIT))


class CandidateTensors(NamedTuple):
    """Vectors with one element for each candidate. `centers` and `sizes` hold x and y."""

    centers: list[Tensor]
    sizes: list[Tensor]
    presence: Tensor


def build_outputs(
    spec: ModelSpec, candidates: list[Candidate], tensors: CandidateTensors
) -> list[Tensor]:
    """Return one tensor for each of `spec.outputs`."""
    layout = LAYOUTS[spec.layout]
    if layout.has_raw_heads:
        return _build_raw_outputs(spec, candidates, tensors)
    build_table = _build_top_k_table if layout.box_coding == "corners" else _build_slot_table
    table = build_table(spec, candidates, tensors)
    if spec.outputs[0].axes == "cs":
        table = table.transpose(1, 0, 2)
    return [table.reshape(*table.shape[:2])]


def _get_scores(spec: ModelSpec, candidates: list[Candidate]) -> Array:
    """Return (N, channels): each candidate's objectness, if the layout has it, and class scores."""
    scores = np.zeros((len(candidates), 1 + spec.class_count))
    for row, candidate in zip(scores, candidates, strict=True):
        row[0] = candidate.objectness
        row[1 + candidate.class_id] = candidate.score / candidate.objectness
    return scores[:, 0 if LAYOUTS[spec.layout].has_objectness else 1 :]


def _normalize_boxes(spec: ModelSpec, columns: list[Tensor]) -> list[Tensor]:
    if not spec.has_normalized_boxes:
        return columns
    return [column * (1 / side) for column, side in zip(columns, spec.input_size * 2, strict=True)]


def _build_slot_table(
    spec: ModelSpec, candidates: list[Candidate], tensors: CandidateTensors
) -> Tensor:
    """Return (slots, channels, 1), with each candidate in its fixed slot."""
    layout = LAYOUTS[spec.layout]
    count = len(candidates)
    slots = [candidate.slot for candidate in candidates]
    grid = build_slot_table(spec.input_size, layout.anchor_count, (*STRIDES, 64))
    grid = np.resize(grid, (spec.slot_count, 4))
    cells = grid[:, :2]
    strides = grid[:, 2:3]
    if layout.box_coding == "yolox":
        background = np.tile([0.5, 0.5, 0, 0], (len(grid), 1))
        inverse_strides = 1 / strides[slots, 0]
        columns = [tensors.centers[k] * inverse_strides - cells[slots, k] for k in (0, 1)]
        columns += [(size * inverse_strides + 1e-4).log() for size in tensors.sizes]
    else:
        background = np.hstack([(cells + 0.5) * strides, strides, strides])
        background /= spec.input_size * 2 if spec.has_normalized_boxes else 1
        columns = _normalize_boxes(spec, tensors.centers + tensors.sizes)
    # Four constant rows follow the candidates' rows. They carry the boxes of the other slots.
    row_count = count + 4
    embedding = np.zeros((4 + count, row_count, 5, count))
    offsets = np.zeros((4 + count, row_count))
    for index in range(count):
        embedding[range(4), index, range(4), index] = 1
        embedding[4 + index, index, 4, index] = 1
    offsets[range(4), range(count, row_count)] = 1
    features = concatenate([*columns, tensors.presence])
    features = features.convolve(embedding.reshape(-1, 5 * count), offsets.ravel())
    scores = _get_scores(spec, candidates)
    channels = np.zeros((4 + scores.shape[1], 4 + count))
    channels[:4, :4] = np.eye(4)
    channels[4:, 4:] = scores.T
    rows = (channels @ features.reshape(4 + count, row_count, 1)).transpose(1, 0, 2)
    scatter = np.hstack([np.zeros((len(grid), count)), background])
    scatter[slots] = np.eye(count, row_count)
    return scatter @ rows


def _build_top_k_table(
    spec: ModelSpec, candidates: list[Candidate], tensors: CandidateTensors
) -> Tensor:
    """Return (rows, 6, 1): corners, score and class."""
    pairs = list(zip(tensors.centers, tensors.sizes, strict=True))
    corners = [center + size * sign for sign in (-0.5, 0.5) for center, size in pairs]
    columns = [
        *_normalize_boxes(spec, corners),
        tensors.presence * np.array([candidate.score for candidate in candidates]),
        tensors.presence * np.array([float(candidate.class_id) for candidate in candidates]),
    ]
    # Applications may stop at the first low score, so no empty row precedes an active sentinel.
    count = len(SENTINELS)
    is_active = tensors.presence[-count:]
    tile = np.tile(np.eye(count), (count, 1))
    distance = (tile @ np.tri(count)) @ is_active - np.repeat(np.arange(1.0, count + 1), count)
    selection = (1 - distance.relu() - (distance * -1).relu()).relu() * (tile @ is_active)
    summation = np.kron(np.eye(count), np.ones(count))
    parts = []
    for column in columns:
        parts += [column[:-count], summation @ (selection * (tile @ column[-count:]))]
    rows = concatenate(parts).reshape(6, len(candidates), 1).transpose(1, 0, 2)
    return np.eye(spec.slot_count, len(candidates)) @ rows


def _assign_cell_parities(candidates: list[Candidate]) -> list[int]:
    """Return a number from 0 to 3 for each candidate: the parities of its column and its row.

    The candidates of one rectangle in one head get different parities, and so never share a cell.
    """
    counts: Counter[tuple[int, int]] = Counter()
    parities = []
    for candidate in candidates:
        key = (candidate.color, candidate.stride)
        # The diagonal box lies over another rectangle. No other uses 3 in the finest head.
        parities.append(3 if candidate.role == "diagonal" else counts[key])
        counts[key] += candidate.role != "diagonal"
    return parities


def _select_cells(positions: Tensor, parities: list[int], period: int, length: int) -> Tensor:
    """Return (N · length) one-hot rows: the cell of each parity whose centre is closest."""
    boundaries = []
    differences = np.zeros((len(parities), length, len(parities), length))
    for index, parity in enumerate(parities):
        cells = np.arange(parity % period, length, period)
        lower = np.arange(length) + 0.5 - period / 2 + 0.013  # No box is centred on a boundary.
        lower[cells[0]] = -length
        boundaries.append(lower)
        differences[index, cells, index, cells] = 1
        differences[index, cells[:-1], index, cells[1:]] = -1
    repetition = np.repeat(np.eye(len(parities)), length, axis=0)
    margins = positions.convolve(repetition, -np.concatenate(boundaries))
    is_above = margins.step(0, 0.02).step(0.5, 0.01).step(0.5, 0.01)
    return differences.reshape(is_above.shape[0], -1) @ is_above


def _encode_boxes(
    spec: ModelSpec, offsets: list[Tensor], sizes: list[Tensor], anchors: Array
) -> Tensor:
    """Code boxes, given in cells: their centres' offsets from their cells' centres, and sizes."""
    if LAYOUTS[spec.layout].box_coding == "anchor":
        parts = [offset * 0.5 + 0.5 for offset in offsets]
        parts += [(sizes[k] * (0.25 / anchors[:, k]) + 1e-6).apply("Sqrt") for k in (0, 1)]
        values = concatenate(parts)
        if not spec.outputs[0].has_logits:
            return values
        values = values.clip()
        return ((values + 1e-4) / (1 - values + 1e-4)).log()
    distances = concatenate(
        [sizes[k] * 0.5 + offsets[k] * sign for sign in (-1, 1) for k in (0, 1)]
    ).relu()
    count = len(anchors)
    repetition = np.kron(np.eye(4), np.tile(np.eye(count), (BIN_COUNT, 1)))
    bins = np.tile(np.repeat(np.arange(BIN_COUNT), count), 4)
    errors = distances.convolve(repetition, -bins)
    # The two closest bins share the probability, so that the expectation is the distance.
    return ((1 - errors.relu() - (errors * -1).relu()).relu() + _MIN_PROBABILITY).log()


def _build_head(
    spec: ModelSpec, candidates: list[Candidate], tensors: CandidateTensors, stride: int
) -> tuple[Tensor, Tensor, list[int], Array]:
    """Put the candidates of one head into their cells.

    Returns:
        The coded boxes (anchors · box channels, H, W), a mask (N, H, W) of each candidate's cell,
        the N candidates' indices, and their anchors' indices in the head.
    """
    anchor_count = LAYOUTS[spec.layout].anchor_count
    indices = [index for index, c in enumerate(candidates) if c.stride == stride]
    count = len(indices)
    parities = np.array(_assign_cell_parities(candidates))[indices]
    # Only the last of the finest head's anchors is large enough for the rectangles.
    anchor_ids = np.arange(count) % anchor_count
    if stride == STRIDES[0]:
        anchor_ids[:] = anchor_count - 1
    anchors = np.reshape(spec.anchors, (3, 3, 2))[STRIDES.index(stride), anchor_ids] / stride
    grid_size = [side // stride for side in spec.input_size]
    # The coarsest head has one candidate for each rectangle at most, so it takes the closest cell.
    period = 1 if stride == STRIDES[-1] else 2
    one_hots = []
    offsets = []
    for axis, length in enumerate(grid_size):
        positions = tensors.centers[axis][indices] * (1 / stride)
        one_hots.append(_select_cells(positions, (parities >> axis).tolist(), period, length))
        offsets.append(positions - np.kron(np.eye(count), np.arange(length) + 0.5) @ one_hots[-1])
    sizes = [size[indices] * (1 / stride) for size in tensors.sizes]
    codes = _encode_boxes(spec, offsets, sizes, anchors)
    width, height = grid_size
    columns = (one_hots[0] * tensors.presence[indices].repeat(width)).reshape(count, 1, width)
    rows = one_hots[1].reshape(count, height, 1)
    mask = concatenate([columns] * height, axis=1) * concatenate([rows] * width, axis=2)
    channel_count = codes.shape[0] // count
    if anchor_count > 1:
        selections = [np.tile(anchor_ids == a, channel_count) * 1.0 for a in range(anchor_count)]
        codes = concatenate([codes * selection for selection in selections])
    codes = codes.reshape(anchor_count * channel_count, count)
    shape = (codes.shape[0], height * width)
    boxes = codes.apply("MatMul", mask.reshape(count, height * width), shape=shape)
    return boxes.reshape(shape[0], height, width), mask, indices, anchor_ids


def _build_raw_outputs(
    spec: ModelSpec, candidates: list[Candidate], tensors: CandidateTensors
) -> list[Tensor]:
    anchor_count = LAYOUTS[spec.layout].anchor_count
    heads = {stride: _build_head(spec, candidates, tensors, stride) for stride in STRIDES}

    def build_feature_map(output: OutputSpec, stride: int) -> Tensor:
        boxes, mask, indices, anchor_ids = heads[stride]
        if output.content == "boxes":
            return boxes
        scores = _get_scores(spec, candidates)[indices]
        background = 0.0
        if output.content == "class_sum":
            scores = scores.sum(axis=1, keepdims=True)
        if output.has_logits:
            scores = scores.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
            background = -MAX_LOGIT
            scores = np.log(scores / (1 - scores)) - background
        if output.content != "all":
            return mask.convolve(scores.T, background)
        box_channels = boxes.shape[0] // anchor_count
        shape = (anchor_count, box_channels + scores.shape[1])
        weights = np.zeros((*shape, boxes.shape[0] + len(indices)))
        weights[:, :box_channels, : boxes.shape[0]] = np.eye(boxes.shape[0]).reshape(
            anchor_count, box_channels, -1
        )
        weights[anchor_ids, box_channels:, boxes.shape[0] + np.arange(len(indices))] = scores
        bias = np.tile(np.where(np.arange(shape[1]) < box_channels, 0, background), anchor_count)
        return concatenate([boxes, mask]).convolve(weights.reshape(len(bias), -1), bias)

    def arrange_axes(feature_map: Tensor, axes: str) -> Tensor:
        channel_count, height, width = feature_map.shape
        if axes == "chw":
            return feature_map
        if axes == "hwc":
            return feature_map.transpose(1, 2, 0)
        channel_count //= anchor_count
        rows = feature_map.reshape(anchor_count, channel_count, height * width).transpose(0, 2, 1)
        if axes == "ahwc":
            return rows.reshape(anchor_count, height, width, channel_count)
        return rows.reshape(anchor_count * height * width, channel_count)

    return [
        arrange_axes(build_feature_map(output, output.stride), output.axes)
        if output.stride
        else concatenate([arrange_axes(build_feature_map(output, s), "sc") for s in STRIDES])
        for output in spec.outputs
    ]
