"""Drawing functions under the names that copies of `examples/walkthrough.py` import."""

from yolotf.plotting.boxes import draw_boxes, draw_cells
from yolotf.plotting.saving import build_grid as contact_sheet

__all__ = ["contact_sheet", "draw_boxes", "draw_cells"]
