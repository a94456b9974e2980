"""Each detection against the labelled objects, by COCO's rules, in faster-coco-eval."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval import faster_eval_api_cpp as evaluation
from faster_coco_eval.core import mask
from numpy.typing import NDArray

from deploy_nms.tuning.labels import UNLABELLED, Classes, Doubles, Integers, Mask, Sample

IOUS = np.linspace(0.5, 0.95, 10)
CROWDED_IOU = 0.3

# `hits` and `ignored` have a bit for each of IOUS. A detection with neither is false. `rank` is
# its place among those of its class in its image.
MATCH = np.dtype(
    [("score", "f4"), ("label", "i4"), ("rank", "u2"), ("hits", "u2"), ("ignored", "u2")]
)
Matches = NDArray[Any]

_BITS = 1 << np.arange(len(IOUS), dtype=np.uint16)
_ANY_AREA = [[0.0, 1e10]]


@dataclass(frozen=True)
class Seen:
    """One image's detections, in its own pixels: those of one setting after another's."""

    path: Path
    size: tuple[int, int]
    boxes: NDArray[np.float32]  # Corners.
    scores: NDArray[np.float32]
    classes: NDArray[np.int32]  # The model's.
    counts: Integers  # For each setting.


@dataclass(frozen=True)
class Truth:
    """One image's objects and crowd regions of the classes that are scored."""

    path: Path
    boxes: Doubles  # Left, top, width and height, in pixels.
    labels: Integers
    is_crowd: Mask

    @classmethod
    def of(cls, sample: Sample, size: tuple[int, int], classes: Classes) -> "Truth":
        labels = _looked_up(classes.of_category, sample.categories)
        boxes = sample.boxes * (2 * size if sample.normalized else 1)
        scored = labels != UNLABELLED
        return cls(sample.path, boxes[scored], labels[scored], sample.is_crowd[scored])

    @property
    def objects(self) -> Integers:
        """Their labels."""
        return self.labels[~self.is_crowd]

    @property
    def crowding(self) -> int:
        """How many objects overlap another of their class."""
        boxes = self.boxes[~self.is_crowd]
        others = Truth(self.path, boxes, self.objects, np.zeros(len(boxes), np.bool_))
        overlaps = others.overlaps(boxes, self.objects)
        np.fill_diagonal(overlaps, 0)
        return int((overlaps > CROWDED_IOU).any(axis=1).sum())

    def overlaps(self, boxes: Doubles, labels: Integers) -> Doubles:
        """IoU within each class. For a crowd region, the part of the box that lies in it."""
        if not (len(boxes) and len(self.boxes)):
            return np.zeros((len(boxes), len(self.boxes)))
        ious = mask.iou(boxes, self.boxes, self.is_crowd.astype(int).tolist())
        return np.where(labels[:, None] == self.labels, ious, 0)


@dataclass(frozen=True)
class Matched:
    """The detections of the classes that are scored, by setting, and best first within a class."""

    matches: Matches
    boxes: Doubles  # Left, top, width and height.
    objects: Integers  # What each one found at the lowest IoU, by its place in `Truth`, or -1.
    starts: Integers  # Of each setting's, and then the end.


def match(truth: Truth, seen: Seen, classes: Classes) -> Matched:
    labels = _looked_up(classes.of_model, seen.classes)
    settings = np.repeat(np.arange(len(seen.counts)), seen.counts)
    order = np.flatnonzero(labels != UNLABELLED)
    groups = settings * len(classes.names) + labels
    order = order[by_falling_score(groups[order], seen.scores[order])]
    labels, groups, boxes = labels[order], groups[order], seen.boxes[order]
    boxes[:, 2:] -= boxes[:, :2]
    matches = np.zeros(len(order), MATCH)
    matches["score"], matches["label"] = seen.scores[order], labels
    places = np.arange(len(order))
    firsts = np.maximum.accumulate(np.where(np.diff(groups, prepend=-1), places, 0))
    matches["rank"] = places - firsts
    starts = np.searchsorted(settings[order], np.arange(len(seen.counts) + 1))
    matched = Matched(matches, boxes.astype(np.float64), np.full(len(order), -1), starts)

    # The others are false at every IoU, and take no object from a later one.
    possible = np.flatnonzero(np.isin(labels, truth.labels))
    matcher = _Matcher(truth)
    assigned = np.zeros((len(order), len(IOUS)), np.int32)
    for rows in np.split(possible, np.searchsorted(possible, starts[1:-1])):
        overlaps = truth.overlaps(matched.boxes[rows], labels[rows])
        if (near := (overlaps >= IOUS[0]).any(axis=1)).any():
            assigned[rows[near]] = matcher.assign(overlaps[near])
    rows = np.flatnonzero(assigned.any(axis=1))
    found = assigned[rows] - 1
    in_crowd = truth.is_crowd[found]
    matches["hits"][rows] = ((found >= 0) & ~in_crowd) @ _BITS
    matches["ignored"][rows] = ((found >= 0) & in_crowd) @ _BITS
    matched.objects[rows] = found[:, 0]
    return matched


def by_falling_score(groups: NDArray[Any], scores: NDArray[np.float32]) -> Integers:
    """The order by group and then by score, in which ties stay as they are."""
    # Positive floats are in the order of their bits.
    keys = (groups.astype(np.int64) << 32) - scores.view(np.int32)
    return np.argsort(keys, kind="stable")


class _Matcher:
    """faster-coco-eval's matching step, which its public classes run only with all the others."""

    def __init__(self, truth: Truth) -> None:
        self._objects = evaluation.Dataset()
        for number, is_crowd in enumerate(truth.is_crowd.astype(int).tolist(), 1):
            entry = {"id": number, "area": 1.0, "iscrowd": is_crowd, "ignore": is_crowd}
            self._objects.append(0, 0, entry)
        self._entries: list[dict[str, float]] = []

    def assign(self, overlaps: Doubles) -> NDArray[np.int32]:
        """For detections in the order of their scores, each one's object from 1, at each IoU."""
        count = len(overlaps)
        ranks = range(len(self._entries), count)
        self._entries += [{"id": rank + 1, "area": 1.0, "score": -float(rank)} for rank in ranks]
        detections = evaluation.Dataset()
        for entry in self._entries[:count]:
            detections.append(0, 0, entry)
        arguments = [[overlaps.tolist()]], self._objects, detections, [0], [0], True
        (result,) = evaluation.COCOevalEvaluateImages(_ANY_AREA, count, IOUS.tolist(), *arguments)
        return np.array(result.__getstate__()[0], np.int32).reshape(len(IOUS), count).T


def _looked_up(labels: dict[int, int], numbers: NDArray[Any]) -> Integers:
    keys, values = np.array(sorted(labels.items())).T
    places = np.searchsorted(keys, numbers).clip(max=len(keys) - 1)
    return np.where(keys[places] == numbers, values[places], UNLABELLED)
