"""`deploy_nms.soft_nms` beside torchvision's hard NMS and OpenCV's Soft-NMS."""

from functools import partial

import cv2
import numpy as np
import torch
import torchvision

from deploy_nms import soft_nms
from scripts.benchmark.list_peers import rectangles
from scripts.benchmark.report import Result, print_table
from scripts.benchmark.timing import median_us
from scripts.benchmark.workloads import flat_boxes


def _times(count):
    boxes, scores = flat_boxes(count)
    tensors = torch.from_numpy(boxes), torch.from_numpy(scores)
    opencv = partial(
        cv2.dnn.softNMSBoxes, rectangles(boxes).round().astype(np.int32), scores, 0.001, 0.5
    )
    kept = len(soft_nms(boxes, scores, soft="none")[0])
    calls = {
        "Ours, 100 out": partial(soft_nms, boxes, scores, max_detections=100),
        "OpenCV, 100 out": partial(opencv, 100),
        "Ours, no limit": partial(soft_nms, boxes, scores),
        "OpenCV, no limit": partial(opencv, 0),
        "Ours, tensors, as many out as hard NMS": partial(soft_nms, *tensors, max_detections=kept),
        "Ours, tensors, no limit": partial(soft_nms, *tensors),
        "torchvision, hard": partial(torchvision.ops.nms, *tensors, 0.5),
    }
    return {name: median_us(call, 0.2) for name, call in calls.items()}


def arrays(options):
    times = {count: _times(count) for count in (100, 1000, 10_000, 100_000)}
    rows = [[f"{count:,}", *row.values()] for count, row in times.items()]
    print_table("soft_nms, Gaussian, synthetic boxes, µs", ["Boxes", *times[100]], rows)
    for what, peer, ours in (
        ("OpenCV, 100 out", "OpenCV, 100 out", "Ours, 100 out"),
        ("OpenCV, no limit", "OpenCV, no limit", "Ours, no limit"),
        ("torchvision, as many out", "torchvision, hard", "Ours, tensors, as many out as hard NMS"),
        ("torchvision, no limit", "torchvision, hard", "Ours, tensors, no limit"),
    ):
        least = min(row[peer] / row[ours] for row in times.values())
        yield Result(f"soft_nms against {what}: the least lead", least, 2)
