"""COCO's metrics from matches, for any resample of the images, with no matching done again.

`weights` is [samples, images]: how often each sample holds each image. Metrics are in percent,
and NaN for a sample with no object.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deploy_nms.tuning.labels import Doubles, Integers
from deploy_nms.tuning.matching import IOUS, MATCH, Matches, by_falling_score

COCO_DETECTIONS = 100  # Of each class in each image count towards AP.
RECALLS = np.linspace(0, 1, 101)
# The score thresholds to choose from. The first keeps all that was detected.
THRESHOLDS = np.r_[0:10, 10:990:10, 990:1000] / 1000

_LEVELS = {"ap": range(len(IOUS)), "ap50": [0], "ap75": [5], "recall": range(len(IOUS))}
_CELLS = 2**18  # Of a table of samples by detections. Larger ones fall out of the cache.


class Counts(NamedTuple):
    """At an IoU of 0.5, over all classes. The last axis of the first two is THRESHOLDS."""

    hits: Doubles
    false: Doubles
    objects: Doubles

    def weighted(self, weights: Doubles) -> "Counts":
        return Counts(*(weights @ column for column in self))

    @property
    def precision(self) -> Doubles:
        return _percent(self.hits, self.hits + self.false)

    @property
    def recall(self) -> Doubles:
        return _percent(self.hits, self.objects)

    @property
    def f1(self) -> Doubles:
        f1 = _percent(2 * self.hits, self.hits + self.false + self.objects)
        return np.where(self.objects > 0, f1, np.nan)


class Outcomes:
    """One setting's matches. `objects` are each image's labels."""

    def __init__(
        self, matches: Sequence[Matches], objects: Sequence[Integers], limit: int | None
    ) -> None:
        images = np.arange(len(matches))
        self._matches = np.frombuffer(b"".join(one.tobytes() for one in matches), MATCH)
        self._images = np.repeat(images, list(map(len, matches)))
        self._objects, self._limit = objects, limit
        labels = np.concatenate(objects)
        self._object_images = np.repeat(images, list(map(len, objects)))[np.argsort(labels)]
        self.labels, self._class_starts = np.unique(np.sort(labels), return_index=True)
        self.everything = np.ones((1, len(matches)))

    @functools.cached_property
    def counts(self) -> Counts:
        """For each image."""
        # How many thresholds each score is above, compared in FP32 as the kernel does.
        passed = np.searchsorted(THRESHOLDS.astype(np.float32), self._matches["score"])
        shape = (len(self._objects), len(THRESHOLDS) + 1)
        cells = self._images * shape[1] + passed
        is_hit, is_ignored = (self._matches[name] & 1 > 0 for name in ("hits", "ignored"))
        hits, false = (
            np.bincount(cells[rows], minlength=shape[0] * shape[1]).reshape(shape)[:, :0:-1]
            .cumsum(axis=1, dtype=np.float64)[:, ::-1]
            for rows in (is_hit, ~is_hit & ~is_ignored)
        )  # fmt: skip
        return Counts(hits, false, np.array([[len(one)] for one in self._objects], np.float64))

    def metric(self, name: str, weights: Doubles) -> Doubles:
        """For `f1`, the best of any threshold."""
        if name == "f1":
            return np.asarray(self.counts.weighted(weights).f1.max(axis=1))
        by_class = self.by_class(name, weights)
        return _percent(np.nansum(by_class, axis=1), 100 * np.isfinite(by_class).sum(axis=1))

    def summary(self) -> dict[str, float]:
        """Every metric, on all the images."""
        return {name: float(self.metric(name, self.everything)[0]) for name in (*_LEVELS, "f1")}

    def by_class(self, name: str, weights: Doubles) -> Doubles:
        """[samples, `labels`]. NaN where a sample has no object of the class."""
        ranking = _Ranking(*self._ranked, _LEVELS[name], len(self.labels))
        step = max(1, _CELLS // max(1, ranking.size))
        parts = []
        for start in range(0, len(weights), step):
            part = weights[start : start + step].astype(np.intp)
            objects = np.add.reduceat(part[:, self._object_images], self._class_starts, axis=1)
            means = ranking.means(part, objects, recall_only=name == "recall")
            parts.append(np.where(objects > 0, 100 * means, np.nan))
        return np.concatenate(parts)

    def curve(self, name: str) -> Doubles:
        """The precision at each of RECALLS, as a mean over the classes, for `ap50` or `ap75`."""
        ranking = _Ranking(*self._ranked, _LEVELS[name], len(self.labels))
        objects = np.diff(self._class_starts, append=len(self._object_images))[None]
        reached, precision = ranking.curves(self.everything.astype(np.intp), objects)
        table = np.zeros((len(self.labels), len(RECALLS)))
        np.maximum.at(table, (ranking.classes, reached[0] - 1), precision[0])
        return np.asarray(100 * np.maximum.accumulate(table[:, ::-1], axis=1).mean(axis=0)[::-1])

    @functools.cached_property
    def _ranked(self) -> tuple[Matches, Integers, Integers]:
        """The matches that bear on AP, by class and score, with their images and classes."""
        matches = self._matches
        # A false detection after the last hit of its class changes nothing.
        lowest = np.full(1 + max(matches["label"].max(initial=0), *self.labels, 0), np.inf)
        hits = matches[matches["hits"] > 0]
        np.minimum.at(lowest, hits["label"], hits["score"])
        counted = matches["score"] >= lowest[matches["label"]]
        rows = np.flatnonzero(counted & (matches["rank"] < (self._limit or np.inf)))
        rows = rows[by_falling_score(matches["label"][rows], matches["score"][rows])]
        classes = np.searchsorted(self.labels, matches["label"][rows])
        return matches[rows], self._images[rows], classes


class _Ranking:
    """The hits, in runs of one IoU and one class. Precision need be known only at a hit."""

    def __init__(
        self,
        matches: Matches,
        images: Integers,
        classes: Integers,
        levels: Sequence[int],
        class_count: int,
    ) -> None:
        self._images, self._shape = images, (len(levels), class_count)
        bits = (1 << np.array(levels, np.uint16))[:, None]
        level, self._rows = np.nonzero(np.ascontiguousarray(matches["hits"]) & bits)
        self.classes = classes[self._rows]
        self._class_start = np.searchsorted(classes, self.classes)
        self._runs = level * class_count + self.classes
        self._run_start = np.searchsorted(self._runs, self._runs)
        self._firsts = np.unique(self._run_start)
        # The ignored detections between each hit and the start of its class, at the hit's IoU.
        ignored = np.flatnonzero(np.ascontiguousarray(matches["ignored"]) & bits)
        self._ignored_images = images[ignored % max(1, len(images))]
        self._ignored = [
            np.searchsorted(ignored, level * len(images) + row)
            for row in (self._class_start, self._rows)
        ]
        self.size = len(images) + len(self._rows) + len(ignored)

    def curves(self, weights: Integers, objects: Integers) -> tuple[Integers, Doubles]:
        """At each hit: how many of RECALLS are reached, and the precision."""
        hits = _running(weights, self._images[self._rows])
        hits = hits[:, 1:] - hits.take(self._run_start, axis=1)
        seen, ignored = _running(weights, self._images), _running(weights, self._ignored_images)
        counted = seen.take(self._rows + 1, axis=1) - seen.take(self._class_start, axis=1)
        counted -= ignored.take(self._ignored[1], axis=1) - ignored.take(self._ignored[0], axis=1)
        recall = hits / np.maximum(objects, 1).take(self.classes, axis=1)
        nearest = np.rint(100 * recall).astype(np.intp)
        return nearest + (recall >= RECALLS[nearest]), hits / np.maximum(counted, 1)

    def means(self, weights: Integers, objects: Integers, *, recall_only: bool) -> Doubles:
        """[samples, classes]: AP or recall, as a mean over the IoUs."""
        if recall_only:
            gains = weights[:, self._images[self._rows]] / np.maximum(objects, 1)[:, self.classes]
        else:
            reached, precision = self.curves(weights, objects)
            # The best precision from each hit on. Lowering the later runs keeps theirs out.
            best = np.maximum.accumulate((precision - 2 * self._runs)[:, ::-1], axis=1)[:, ::-1]
            steps = np.diff(reached, axis=1, prepend=0)
            steps[:, self._firsts] = reached[:, self._firsts]
            gains = steps * (best + 2 * self._runs) / len(RECALLS)
        table = np.zeros((len(weights), self._shape[0] * self._shape[1]))
        if len(self._firsts):
            table[:, self._runs[self._firsts]] = np.add.reduceat(gains, self._firsts, axis=1)
        return np.asarray(table.reshape(len(weights), *self._shape).mean(axis=1))


def _running(weights: Integers, images: Integers) -> Integers:
    """The weight of the first 0, 1, 2, ... of some detections."""
    sums = np.zeros((len(weights), len(images) + 1), weights.dtype)
    np.cumsum(weights.take(images, axis=1), axis=1, out=sums[:, 1:])
    return sums


def _percent(part: Doubles, whole: Doubles) -> Doubles:
    with np.errstate(invalid="ignore", divide="ignore"):
        return 100 * part / whole
