"""Boxes, captions and fonts."""

import numpy as np
from PIL import Image

from yolotf.plotting.boxes import draw_boxes
from yolotf.plotting.fonts import make_displayable


def test_no_small_object_is_covered():
    corners = np.array([(x, y) for x in range(40, 200, 20) for y in (40, 60, 80)])
    boxes = np.hstack([corners, corners + 8])
    pixels = np.asarray(draw_boxes(Image.new("RGB", (320, 240)), boxes, [0] * 24, ["car 0.9"] * 24))
    assert not any(pixels[y1:y2, x1:x2].any() for x1, y1, x2, y2 in boxes)
    assert pixels[:12].any()  # The legend.


def test_a_caption_is_not_drawn_on_a_neighbour():
    boxes = np.array([(40, 120, 160, 200), (40, 40, 160, 119)])
    pixels = np.asarray(draw_boxes(Image.new("RGB", (320, 240)), boxes, [0, 1], ["lower", ""]))
    assert not pixels[44:115, 44:156].any()
    assert pixels[124:130, 44:60].any()


def test_text_is_transliterated_only_without_a_font():
    assert make_displayable("кошка") == "кошка"
    assert make_displayable("猫") in ("猫", "Mao")
