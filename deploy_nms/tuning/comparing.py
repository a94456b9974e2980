"""Settings are chosen on some images and scored on the others, and a gain gets an interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from deploy_nms.tuning.dataset import Dataset, Progress, tracked
from deploy_nms.tuning.labels import Doubles, Integers
from deploy_nms.tuning.metrics import Counts
from deploy_nms.tuning.operating import best_place

FOLDS = 5
SPLITS = 5  # On a few hundred images, the luck of one split is as large as a usual gain.
RESAMPLES = 500
CONFIDENCE = 95
MIN_IMAGES = 2 * FOLDS  # With an object.


@dataclass(frozen=True)
class Gain:
    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"


def assign_folds(objects: Sequence[Integers], random: np.random.Generator) -> Integers:
    """At random, but so that the folds have their share of the images with objects."""
    order = random.permutation(len(objects))
    order = order[np.argsort([len(objects[image]) == 0 for image in order], kind="stable")]
    return np.argsort(order) % FOLDS


class CrossValidation:
    """Scores every setting on all the images, and on all but each fold of each split."""

    def __init__(
        self,
        dataset: Dataset,
        settings: int,
        metric: str,
        seed: int,
        progress: Progress,
        threads: int = 1,
    ) -> None:
        self._dataset, self._metric, self._seed, self._progress = dataset, metric, seed, progress
        self._threads = threads
        random = np.random.default_rng([seed, 0])
        # Each split's folds have numbers of their own.
        self.folds = np.array(
            [split * FOLDS + assign_folds(dataset.objects, random) for split in range(SPLITS)]
        )
        numbers = np.arange(SPLITS * FOLDS)
        others = (self.folds[numbers // FOLDS] != numbers[:, None]).astype(np.float64)
        self._scores = np.zeros((settings, len(numbers)))
        self._thresholds = np.zeros((settings, len(numbers)), np.intp)

        def score(setting: int) -> dict[str, float]:
            outcomes = dataset.outcomes(setting)
            self._scores[setting] = outcomes.metric(metric, others)
            if metric == "f1":  # Its threshold is part of what is chosen.
                self._thresholds[setting] = [*map(best_place, outcomes.counts.weighted(others).f1)]
            return outcomes.summary()

        scored = dataset.scored(score, range(settings), threads)
        self.summaries = list(tracked(scored, settings, "Scoring", progress))

    def best(self, among: Sequence[int]) -> int:
        """On all the images."""
        return among[int(_first_best(np.array([self.summaries[n][self._metric] for n in among])))]

    def picks(self, among: Sequence[int]) -> Integers:
        """For each fold, the best setting on the other images."""
        return np.asarray(np.array(among)[_first_best(self._scores[among])])

    def compare(
        self, picks: Sequence[Integers], images: Sequence[int] | None = None
    ) -> tuple[list[float], list[Gain]]:
        """The held-out score of each, and the gain of the later ones over the first."""
        images = range(self.folds.shape[1]) if images is None else images
        count, random = len(images), np.random.default_rng([self._seed, 1])
        # First the images as they are. All are scored on the same resamples, so that what the
        # images do to every setting cancels.
        resamples = random.multinomial(count, [1 / count] * count, RESAMPLES)
        weights = np.vstack([np.ones(count), resamples])
        steps = [(own, folds) for own in picks for folds in self.folds]
        scored = self._dataset.scored(
            lambda step: self._held_out(*step, images, weights), steps, self._threads
        )
        listed = list(tracked(scored, len(steps), "Resampling", self._progress))
        scores = np.reshape(listed, (len(picks), SPLITS, len(weights)))
        gains = [_gain(other - scores[0]) for other in scores[1:]]
        return scores[..., 0].mean(axis=1).tolist(), gains

    def _held_out(
        self, picks: Integers, folds: Integers, images: Sequence[int], weights: Doubles
    ) -> Doubles:
        """The images pooled, each with the detections of the setting that was chosen without it."""
        outcomes = self._dataset.outcomes(picks[folds], images)
        if self._metric != "f1":
            return outcomes.metric(self._metric, weights)
        places = self._thresholds[picks[folds], folds][images, None]
        hits, false = (np.take_along_axis(table, places, axis=1) for table in outcomes.counts[:2])
        return Counts(hits, false, outcomes.counts.objects).weighted(weights).f1[:, 0]


def _gain(differences: Doubles) -> Gain:
    """From each split's difference on the images as they are, and then on each resample.

    The resamples give only the spread. They have fewer distinct objects of each class, which can
    shift a gain in AP by half its size, and their percentiles with it.

    The spread is over the splits too, which stands in for choosing again on each resample. That of
    their mean is too narrow: it finds a gain among equal settings up to four times too often.
    """
    # Rounded, so that the order of a sum cannot pass for a gain. Adding 0 drops the sign of 0.
    value = float(differences[:, 0].mean().round(8) + 0)
    spread = float(np.nanstd(differences[:, 1:]).round(8))
    reach = NormalDist().inv_cdf(0.5 + CONFIDENCE / 200) * spread
    return Gain(value, value - reach, value + reach)


def _first_best(scores: Doubles) -> Integers:
    return np.asarray(scores.round(8).argmax(axis=0))
