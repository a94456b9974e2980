"""The score threshold to deploy with."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deploy_nms.tuning.labels import Doubles
from deploy_nms.tuning.metrics import THRESHOLDS, Outcomes


@dataclass(frozen=True)
class OperatingPoint:
    """At an IoU of 0.5, over all classes, in percent."""

    score_threshold: float
    precision: float
    recall: float
    f1: float


def point_at(outcomes: Outcomes, place: int, lowest: float) -> OperatingPoint:
    """`place` is in THRESHOLDS, and `lowest` the threshold that the detections were made with."""
    counts = outcomes.counts.weighted(outcomes.everything)
    figures = (
        float(np.nan_to_num(figure[0, place]))
        for figure in (counts.precision, counts.recall, counts.f1)
    )
    return OperatingPoint(max(float(THRESHOLDS[place]), lowest), *figures)


def best_place(values: Doubles) -> int:
    """Of thresholds that tie, the middle one leaves the most room on other images."""
    tied = np.flatnonzero(values == np.nanmax(values))
    middle = THRESHOLDS[tied[[0, -1]]].mean() + 1e-6  # The higher of two.
    return int(tied[np.abs(THRESHOLDS[tied] - middle).argmin()])


def recommend_threshold(
    outcomes: Outcomes,
    lowest: float,
    precision: float | None,
    rerun: Callable[[float], Outcomes] | None = None,
) -> OperatingPoint | None:
    """The best F1, or the best recall with this precision, from 0 to 1. None if it is not reached.

    `rerun` gives the outcomes at a threshold, if that does more than drop the lower scores.
    """
    counts = outcomes.counts.weighted(outcomes.everything)
    merit, wanted = counts.f1[0], round(100 * (precision or 0), 8)
    if precision is not None:
        # With equal hits, F1 prefers the fewer false detections.
        merit = np.where(counts.precision[0] >= wanted, counts.hits[0] + merit / 200, np.nan)
    while not np.isnan(merit).all():
        point = point_at(outcomes, place := best_place(merit), lowest)
        if rerun:
            point = point_at(rerun(point.score_threshold), place, lowest)
        if point.precision >= wanted:
            return point
        merit[place] = np.nan
    return None
