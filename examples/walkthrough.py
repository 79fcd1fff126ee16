"""From boxes to targets, to the loss at initialisation, to the loss at the truth.

python examples/walkthrough.py [FIGURE.png]     (the figure needs the train extra)
"""

import math
import sys
from pathlib import Path

import numpy as np

import yoloref

spec = yoloref.HeadSpec(
    anchors=[(16, 24), (32, 20), (60, 70), (110, 60)],
    masks=[[2, 3], [0, 1]],
    strides=[32, 16],
    num_classes=2,
)
image_size = (128, 192)
boxes = np.array([[[20, 30, 84, 104], [120, 20, 150, 42], [150, 80, 168, 108]]], float)
labels = np.array([[0, 1, 1]])

print("1. Each box is assigned to the anchor of the most similar shape, in the cell of its centre.")
y_true = yoloref.encode(boxes, labels, spec, image_size)
for grid, head in zip(y_true, spec.heads, strict=True):
    for row, col, anchor in np.argwhere(grid[0, ..., 4]):
        box = grid[0, row, col, anchor, :4]
        print(
            f"   {box} -> stride {head.stride}, row {row}, col {col}, anchor {head.anchors[anchor]}"
        )

print("2. A new model gives zero logits: every probability is 1/2, and has a loss of ln 2.")
terms = yoloref.loss([np.zeros_like(grid) for grid in y_true], boxes, labels, spec)
for name, value in terms._asdict().items():
    print(f"   {name:6}{value[0]:9.4f} = {value[0] / math.log(2):7.2f} ln 2")
slots = sum(grid[..., 4].size for grid in y_true)
ignored = slots - round((terms.obj + terms.noobj)[0] / math.log(2))
print(f"   Of {slots} slots, 3 are assigned, and {ignored} overlap a box enough to be ignored.")

print("3. The logits that decode to the targets have a loss of zero.")
y_pred = yoloref.perfect_logits(y_true, spec)
print(f"   loss {yoloref.loss(y_pred, boxes, labels, spec).total[0]:.1e}")

if len(sys.argv) > 1:
    from PIL import Image

    from yolotf.plotting.boxes import draw_boxes, draw_cells
    from yolotf.plotting.saving import save_grid

    tiles = []
    for grid, stride in zip(y_true, spec.strides, strict=True):
        cells = np.where(grid[0, ..., 4], grid[0, ..., 5:].argmax(axis=-1), -1).max(axis=-1)
        tile = draw_cells(Image.new("RGB", (576, 384), "dimgrey"), cells, stride, zoom=3)
        tiles.append(draw_boxes(tile, 3 * boxes[0], labels[0], [f"class {c}" for c in labels[0]]))
    save_grid(Path(sys.argv[1]), tiles)
