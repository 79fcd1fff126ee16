"""Draw the slots that six assigners choose for three boxes: python examples/assigners.py OUT.png"""

import sys

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import yoloref
from yoloref import PRESETS, HeadSpec
from yoloref.layout import build_grid_layout

IMAGE_SIDE = 128
ZOOM = 2
BOXES = np.array([(10, 30, 92, 118), (62, 14, 116, 66), (21, 9, 27, 15)], float)
COLORS = "#0072b2", "#d55e00", "#009e73"
HEADS = HeadSpec([(10, 13), (30, 61), (116, 90)], [[0], [1], [2]], (8, 16, 32), num_classes=1)
PANELS = [  # Title, preset and branch.
    ("darknet", "darknet", 0),
    ("yolov5", "yolov5", 0),
    ("yolox", "yolox", 0),
    ("yolov8", "yolov8", 0),
    ("yolo11; yolo26, one-to-many", "yolo26", 0),
    ("yolo26, one-to-one", "yolo26", 1),
]


def build_logits(spec, slots):
    """Return `raw` in which each slot approximately predicts the box with the nearest centre."""
    points = slots.corner + slots.stride / 2
    centers = (BOXES[:, :2] + BOXES[:, 2:]) / 2
    boxes = BOXES[np.linalg.norm(points[:, None] - centers, axis=-1).argmin(axis=1)]
    noise = np.random.default_rng(0).normal(0, 0.08, boxes.shape)
    boxes += noise * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    t = np.zeros((len(points), spec.channels))
    if not isinstance(spec, HeadSpec):  # Assignment to anchors does not depend on the predictions.
        t[:, spec.box] = spec.coder.encode(boxes - np.tile(slots.corner, 2), slots)
    shapes = spec.grid_shapes((IMAGE_SIDE, IMAGE_SIDE))
    return [t[slots.head == h].reshape(1, *shape) for h, shape in enumerate(shapes)]


def draw_panel(title, preset, branch):
    """Draw the boxes, and a ring at the point of each slot that `branch` assigns."""
    config = PRESETS[preset]
    spec = config.build_spec(HEADS)
    slots, _, _ = build_grid_layout(spec.heads, IMAGE_SIDE, IMAGE_SIDE)
    matches = yoloref.assign(build_logits(spec, slots), [BOXES], [[0, 0, 0]], spec, config)

    scale = 2 * ZOOM  # Drawn at twice the final size, for antialiasing.
    side = scale * IMAGE_SIDE
    image = Image.new("RGB", (side, side), "#f4f4f4")
    draw = ImageDraw.Draw(image)
    for box, color in zip(BOXES, COLORS, strict=True):
        draw.rectangle(list(box * scale), outline=color, width=3)
    for slot, gt_index in zip(matches.slot, matches.truth, strict=True):
        if slots.head[slot] // len(spec.strides) == branch:
            point = slots.corner[slot] + slots.stride[slot] / 2
            radius = 0.55 * slots.stride[slot, 0] + 2
            draw.circle(list(point * scale), radius, outline=COLORS[gt_index], width=4)
    draw.text((side - 8, side - 4), title, "black", ImageFont.load_default(28), "rd")
    return image.reduce(2)


step = ZOOM * IMAGE_SIDE + 8
figure = Image.new("RGB", (3 * step - 8, 2 * step - 8), "white")
for index, panel in enumerate(PANELS):
    figure.paste(draw_panel(*panel), (index % 3 * step, index // 3 * step))
figure.save(sys.argv[1] if sys.argv[1:] else "assigners.png", optimize=True)
