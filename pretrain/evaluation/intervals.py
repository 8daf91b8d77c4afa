"""Means with 95% intervals."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

_Z = statistics.NormalDist().inv_cdf(0.975)
_SHARES = re.compile(r"(^|_)(acc|accuracy|em|exact|match|f1|pass|precision|recall|rouge\w*)(_|@|$)")


class Estimate(NamedTuple):
    score: float
    low: float | None
    high: float | None

    def within(self, least: float, most: float) -> "Estimate":
        if self.low is None or self.high is None or not least <= self.score <= most:
            return self
        return Estimate(self.score, max(least, self.low), min(most, self.high))

    def exp(self) -> "Estimate":
        """Turn a loss into a perplexity."""
        return Estimate._make(x if x is None else math.exp(min(x, 700)) for x in self)


def metric_bounds(metric: str, value: float) -> tuple[float, float]:
    """Guess an lm-eval metric's range from its name. `value` tells a share from a percentage."""
    if metric == "mcc":
        return -1, 1
    if metric in ("bleu", "chrf", "chrf++"):
        return 0, 100
    if re.search("perplexity|bits_per_byte|brier|^ter$", metric):
        return 1 if "perplexity" in metric else 0, math.inf
    # RULER names its metrics by their length. LongBench's end in `score`.
    is_share = _SHARES.search(metric) or metric.isdigit() or metric.endswith("score")
    if is_share and not metric.endswith("_diff") and 0 <= value <= 100:
        return 0, 1 if value <= 1 else 100
    return -math.inf, math.inf


def mean(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    """The mean with Student's interval, or with Wilson's if every value is `least` or `most`."""
    count, centre = len(values), statistics.fmean(values)
    if set(values) <= {least, most}:
        return _wilson(centre, count, least, most)
    if count == 1 or not math.isfinite(centre):
        return Estimate(centre, None, None)
    half = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
    return Estimate(centre, max(least, centre - half), min(most, centre + half))


def mean_by_document(values: Sequence[float], documents: Sequence[int]) -> Estimate:
    """The mean of passages, of which only those from different documents are independent.

    The variance is the jackknife's, leaving out a document at a time. Documents of unequal size
    count as fewer (Kish's effective number) for the degrees of freedom. With one passage from each,
    this is Student's interval. A single document gives none.
    """
    centre, residuals = statistics.fmean(values), defaultdict(list)
    for value, document in zip(values, documents, strict=True):
        residuals[document].append(value - centre)
    if (count := len(residuals)) == 1:
        return Estimate(centre, None, None)
    shifts = (sum(own) / (len(values) - len(own)) for own in residuals.values())
    error = math.hypot(*shifts) * math.sqrt(1 - 1 / count)
    effective = len(values) ** 2 / sum(len(own) ** 2 for own in residuals.values())
    half = float(stdtrit(max(1, effective - 1), 0.975)) * error
    return Estimate(centre, centre - half, centre + half)


def clustered_mean(scores: Sequence[float], questions: int) -> Estimate:
    """The mean of samples' scores, each the per cent of its questions that were answered rightly.

    A sample's questions may fail together. So this is Wilson's interval for as many independent
    questions as would give the variance seen between samples, and never more than all `questions`.
    That number is then cut by (z / t)², since a few samples tell little of a variance.
    """
    count, centre = len(scores), statistics.fmean(scores)
    if count == 1:
        return _wilson(centre, 1, 0, 100)
    variance = statistics.variance(scores) / count
    effective = min(questions, centre * (100 - centre) / variance) if variance else questions
    return _wilson(centre, effective * (_Z / float(stdtrit(count - 1, 0.975))) ** 2, 0, 100)


def _wilson(centre: float, count: float, least: float, most: float) -> Estimate:
    """Wilson's interval for a `count` that may be a fraction, which scipy's `binomtest` refuses."""
    share, shift = (centre - least) / (most - least), _Z**2 / count
    half = math.sqrt(shift * share * (1 - share) + shift**2 / 4)
    low, high = (
        least + (most - least) * (share + shift / 2 + x) / (1 + shift) for x in (-half, half)
    )
    return Estimate(centre, max(least, min(low, centre)), min(most, max(high, centre)))


def paired_gain(
    values: Sequence[float], baseline: Sequence[float], most: float, questions: int | None = None
) -> Estimate:
    """The mean gain on the same samples, scored in steps from 0 to `most`, so ties may be luck.

    If no sample differs from another, their `questions` count as independent: see `clustered_mean`.
    """
    gains = [value - other for value, other in zip(values, baseline, strict=True)]
    gain, are_alike = gains[0], len(gains) > 1 and len(set(gains)) == 1
    if not any(gains) or (are_alike and abs(gain) < most):
        trials = questions if questions and are_alike else len(gains)
        share = 1 - 0.05 ** (1 / trials)  # bounds the trials that might gain otherwise
        return Estimate(float(gain), gain - share * (most + gain), gain + share * (most - gain))
    return mean(gains, -most, most)


def over_seeds(
    estimates: Sequence[Estimate], least: float = -math.inf, most: float = math.inf
) -> Estimate:
    """Average the seeds. The interval is over the seeds, or over the samples if that is wider."""
    if len(estimates) == 1:
        return estimates[0].within(least, most)
    score, low, high = mean([x.score for x in estimates])
    lows = [x.score if x.low is None else x.low for x in estimates]
    highs = [x.score if x.high is None else x.high for x in estimates]
    return Estimate(
        score,
        max(min(low or 0, statistics.fmean(lows)), least),
        min(max(high or 0, statistics.fmean(highs)), most),
    )
