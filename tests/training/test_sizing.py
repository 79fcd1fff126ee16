"""The image size and the crop size follow the box sizes."""

import numpy as np
import pytest

from yolotf.data import Example
from yolotf.training.sizing import choose_sizing


@pytest.mark.parametrize(("box_side", "is_small"), [(20, True), (900, False)])
def test_small_boxes_get_a_larger_image_and_crops(box_side, is_small):
    boxes = np.array([[0.0, 0, box_side, box_side]])
    example = Example("a.jpg", boxes, [0], crowd=np.array([False]), size=(1080, 1920))
    sizing = choose_sizing([example], 2, on_gpu=False)
    assert (sizing.image_size > 320, bool(sizing.crop_size)) == (is_small, is_small)
