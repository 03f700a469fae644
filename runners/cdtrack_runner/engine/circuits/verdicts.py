"""Gives each component a verdict from its effects on test rows.

The chance that any of a checkpoint's verdicts is a false positive is at most 5% (Bonferroni).
"""

from dataclasses import dataclass

from scipy.special import stdtrit
from torch import Tensor

from cdtrack_runner.engine.evaluation import intervals

UNSURE = "unsure"
# An effect is small within this share of clean-less-empty, and always within this many nats.
SMALL_SHARE, SMALL_NATS = 0.05, 0.01
_LEVEL = 0.05


@dataclass(frozen=True)
class _Estimate:
    mean: float
    margin: float

    def is_large(self, small: float) -> bool:
        """Clearly not zero, and by its estimate not small."""
        return abs(self.mean) > max(self.margin, small)

    def is_small(self, small: float) -> bool:
        return abs(self.mean) + self.margin <= small

    @property
    def direction(self) -> str:
        return "supports" if self.mean > 0 else "opposes"


def verdict(
    total: Tensor,
    mean: Tensor | None,
    direct: Tensor | None,
    groups: Tensor,
    clean_less_empty: float,
    n_measured: int,
) -> str:
    """Each effect is (n,). `mean` is None if `total` is already under the mean. `n_measured` counts the measured components."""
    small, given = (
        max(SMALL_SHARE * abs(clean_less_empty), SMALL_NATS),
        {"total": total, "mean": mean, "direct": direct},
    )
    effects = {name: values for name, values in given.items() if values is not None}
    # Bonferroni's correction of a two-sided t-test, with the groups as units.
    factor = stdtrit(len(groups.unique()) - 1, 1 - _LEVEL / (2 * n_measured * len(effects)))
    estimates = {}
    for name, values in effects.items():
        if (error := intervals.clustered_error(values, groups)) is None:
            return UNSURE
        estimates[name] = _Estimate(float(values.mean()), factor * error)

    in_total = estimates["total"]
    if in_total.is_large(small):
        return in_total.direction
    directly = estimates.get("direct")
    if directly and directly.is_large(small) and in_total.is_small(max(small, abs(directly.mean) / 2)):
        return "compensated"
    # A counterfactual shows only what differs between the prompts, which a previous-token head's work may not.
    if (under_mean := estimates.get("mean")) and under_mean.is_large(small):
        return under_mean.direction
    return "no_effect" if all(estimate.is_small(small) for estimate in estimates.values()) else UNSURE
