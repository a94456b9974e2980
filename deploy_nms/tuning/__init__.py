"""`tune`: whether Soft-NMS helps a model on labelled images, and with which settings.

    labels.py, coco.py, yolo.py   each image's objects, in the model's classes
    parts.py, kernels.py          the model cut at its node, and the native nodes on their own
    sweeping.py                   each image through the whole grid (grid.py)
    matching.py, metrics.py       detections against objects, and metrics for any sample of images
    comparing.py                  cross-validation and the paired bootstrap
    threads.py                    the sweep and the scoring on several threads
    searching.py, evaluating.py   the command's two modes, whose results (results.py) are shown by
    summary.py, report.py

`tuning.tune` checks that the libraries are there before it imports the rest.
"""
