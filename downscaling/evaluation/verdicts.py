"""What a reader wants first, in words: is a model better than the baselines, by how much, and where is it weak?"""

import math
from typing import NamedTuple

from downscaling.evaluation.scorecard import Scorecard
from verification import Interval


class Finding(NamedTuple):
    words: str
    interval: str
    standing: str  # "good", "weak", or "unclear" where it is small or within chance.


_UNKNOWN = Finding("n/a", "", "unclear")


def verdict(card: Scorecard, name: str) -> dict[str, Finding]:
    scores, rival = card.scores[name], card.scores[card.rival]["crps"].value
    gap = Interval(*(n / rival if rival else math.nan for n in card.difference(name, card.rival)["crps"]))
    standing = "good" if gap.high < 0 else "weak" if gap.low > 0 else "unclear"
    side = {"good": "better", "weak": "worse"}.get(standing, "lower" if gap.value < 0 else "higher")
    words = f"{abs(gap.value):.1%} {side}" + (", within chance" if standing == "unclear" else "")
    spread = Interval(*(n - 1 for n in scores.get("spread_skill_ratio", [math.nan] * 3)))
    return {
        "skill": Finding(words, _span(gap, "+.1%"), standing) if math.isfinite(gap.value) else _UNKNOWN,
        "mean": _fault(scores["relative_bias"], 0.05, "too dry", "too wet"),
        "spread": _fault(spread, 0.1, "too narrow", "too wide"),
        "heavy": _fault(scores["heavy_rain_bias"], 0.2, "too rare", "too common"),
        "light": _fault(scores["light_rain_bias"], 0.02, "of the area too little", "of the area too much"),
    }


def _fault(error: Interval, tolerance: float, below: str, above: str) -> Finding:
    """An error is a weakness if it is beyond both `tolerance` and chance."""
    if not math.isfinite(error.value):
        return _UNKNOWN
    span = _span(error, "+.0%")
    if abs(error.value) <= tolerance:
        return Finding(f"about right ({error.value:+.0%})", span, "unclear")
    words = f"{abs(error.value):.0%} {below if error.value < 0 else above}"
    # With no event in any member, all resamples agree however few were observed.
    is_clear = (error.low > 0 or error.high < 0) and error.low < error.high
    return Finding(words, span, "weak") if is_clear else Finding(f"{words}, within chance", span, "unclear")


def _span(interval: Interval, form: str) -> str:
    return f"{interval.low:{form}} to {interval.high:{form}}" if math.isfinite(interval.low + interval.high) else ""
