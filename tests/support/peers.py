"""Other people's hard NMS, to agree with and to be timed against."""

import numpy as np
import onnx.parser
import torch
import torchvision

from deploy_nms.reference.node import decoded_boxes, final_scores

_ONNX_NMS = """
    <ir_version: 8, opset_import: ["": 13]>
    nms (float[1,N,4] boxes, float[1,C,N] scores, int64[1] limit, float[1] iou, float[1] threshold)
        => (int64[K,3] picks)
    { picks = NonMaxSuppression (boxes, scores, limit, iou, threshold) }"""


def onnx_nms_model():
    return onnx.parser.parse_model(_ONNX_NMS)


def onnx_nms_feeds(inputs, settings, encoding):
    return {
        "boxes": decoded_boxes(inputs, 0, encoding).reshape(1, -1, 4).contiguous().numpy(),
        "scores": final_scores(inputs, 0, encoding).T[None].contiguous().numpy(),
        "limit": np.int64([settings.max_detections]),
        "iou": np.float32([settings.iou_threshold]),
        "threshold": np.float32([settings.score_threshold]),
    }


def torchvision_nms(head, settings):
    """On one [4+C,N] head: the kept boxes, scores and classes."""
    classes, anchors = (head[4:] > settings.score_threshold).nonzero(as_tuple=True)
    rows, scores = head[:4, anchors].T, head[4:][classes, anchors]
    centres, reach = rows[:, :2], rows[:, 2:] / 2
    boxes = torch.cat([centres - reach, centres + reach], dim=1)
    kept = torchvision.ops.batched_nms(boxes, scores, classes, settings.iou_threshold)
    kept = kept[: settings.max_detections]
    return boxes[kept], scores[kept], classes[kept]
