"""An adapter for `torchvision.ops`."""

import torch
from torchvision import ops

FRAMEWORK = "torch"


def _on_tensors(function):
    return lambda a, b: function(torch.as_tensor(a), torch.as_tensor(b))


iou, giou = _on_tensors(ops.box_iou), _on_tensors(ops.generalized_box_iou)
diou, ciou = _on_tensors(ops.distance_box_iou), _on_tensors(ops.complete_box_iou)


def nms(boxes, scores, iou_threshold, labels):
    return ops.batched_nms(*map(torch.as_tensor, (boxes, scores, labels)), iou_threshold)
