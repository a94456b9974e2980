"""Peers that take a list of boxes, which NumPy first filters and decodes.

Each function takes that list and the settings, and gives a row for each pick.
"""

import cv2
import numpy as np
import tensorflow as tf
import torch
import torchvision

tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
torch.set_num_threads(1)
cv2.setNumThreads(1)

CLASS_SPACING = 8192  # Peers with no classes get each class's boxes this far from the last's.


def candidates(head, image, threshold, encoding):
    """Corners, scores and classes. It reads and decodes as little as NumPy can."""
    raw = head["scores"][image]
    if encoding.has_objectness:
        likely = np.flatnonzero(raw[:, 4] > threshold)
        rows = raw[likely].astype(np.float32, copy=False)
        final = rows[:, 5:] * rows[:, 4:5]
        among, classes = np.divmod(np.flatnonzero(final > threshold), final.shape[1])
        anchors, scores, boxes = likely[among], final[among, classes], rows[among, :4]
    else:
        logits = encoding.activation == "sigmoid"
        raw = raw[encoding.score_offset :]
        passing = np.flatnonzero(
            raw > np.float32(np.log(threshold / (1 - threshold)) if logits else threshold)
        )
        scores = raw.ravel()[passing]
        scores = 1 / (1 + np.exp(-scores)) if logits else scores
        if encoding.score_layout == "channels_first":
            classes, anchors = np.divmod(passing, raw.shape[1])
            rows = head["boxes"][image, : encoding.box_channels].T
        else:
            anchors, classes = np.divmod(passing, raw.shape[1])
            rows = head["boxes"][image]
        if encoding.box_format == "distribution":
            distinct, places = np.unique(anchors, return_inverse=True)
            return (
                _from_distributions(rows[distinct], head["anchors"][distinct])[places],
                scores,
                classes,
            )
        boxes = rows[anchors]
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    if encoding.box_format == "cell":
        cells = head["anchors"][anchors]
        centres, sizes = centres * cells[:, 2:] + cells[:, :2], np.exp(sizes) * cells[:, 2:]
    reach = sizes / 2
    return np.concatenate([centres - reach, centres + reach], axis=1), scores, classes


def _from_distributions(logits, cells):
    powers = np.exp(logits.reshape(-1, 4, logits.shape[1] // 4))
    reach = (
        powers @ np.arange(powers.shape[2], dtype=np.float32) / powers.sum(axis=2) * cells[:, 2:]
    )
    return np.concatenate([cells[:, :2] - reach[:, :2], cells[:, :2] + reach[:, 2:]], axis=1)


def rectangles(corners):
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)


def torchvision_hard(corners, scores, classes, settings):
    tensors = map(torch.from_numpy, (corners, scores, classes))
    return torchvision.ops.batched_nms(*tensors, settings.iou_threshold)[: settings.max_detections]


def opencv_hard(corners, scores, classes, settings):
    thresholds = settings.score_threshold, settings.iou_threshold
    picks = cv2.dnn.NMSBoxesBatched(rectangles(corners), scores, classes, *thresholds)
    return picks[: settings.max_detections]


def opencv_soft(corners, scores, classes, settings):
    """It takes whole numbers only."""
    boxes = rectangles(corners).astype(np.int32)
    boxes[:, 0] += classes * CLASS_SPACING
    method = 2 if settings.soft == "gaussian" else 1
    options = settings.score_threshold, settings.iou_threshold, settings.max_detections
    return cv2.dnn.softNMSBoxes(boxes, scores, *options, settings.sigma, method)[1]


def tensorflow_gaussian(corners, scores, classes, settings):
    return tf.raw_ops.NonMaxSuppressionV5(
        boxes=corners + (classes * CLASS_SPACING).astype(np.float32)[:, None],
        scores=scores,
        max_output_size=settings.max_detections,
        iou_threshold=1.0,
        score_threshold=settings.score_threshold,
        soft_nms_sigma=settings.sigma / 2,
    )[0]
