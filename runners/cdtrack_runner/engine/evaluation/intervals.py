"""How far a mean over test examples can be trusted. Documents are the independent units."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from scipy.special import betaincinv, stdtrit
from torch import Tensor

# Rounding alone gives an unchanged activation of Pythia half this KL, so a share of less means nothing.
NOISE_FLOOR = 1e-7
# Such a site is flagged as weak. Nothing flags kl_closed, so no share is taken of less.
WEAK = 1e-3
# In nats. Rounding moves a logit by up to a tenth of this, and steadily enough to pass a test of significance.
SMALLEST_DIFFERENCE = 1e-3
# With fewer, an interval that claims 95% would miss far too often.
FEWEST_DOCUMENTS = 10
_RESAMPLES = 2000
_AT_ONCE = 100
_NAMES = ("kl", "kl_mean", "kl_recovered", "shuffle_gap")
_QUANTILES = {"low": 0.025, "high": 0.975}


def clustered_error(values: Tensor, documents: Tensor) -> float | None:
    """The standard error of the mean."""
    return _error(values, documents) if _are_enough(documents) else None


def _error(values: Tensor, documents: Tensor) -> float:
    sums = _by_document(values - values.mean(), documents)
    count = len(sums)
    return float((count / (count - 1) * sums.square().sum()).sqrt() / len(values))


def differs_from_zero(values: Tensor, documents: Tensor) -> bool:
    """The mean, by a two-sided t-test at 5% with the documents as units. Unlike a bootstrap, it allows for few of them."""
    if (count := len(documents.unique())) < 2:
        return False
    return abs(float(values.mean())) > stdtrit(count - 1, _QUANTILES["high"]) * _error(values, documents)


def is_clear(values: Tensor, documents: Tensor) -> bool:
    """Whether a mean difference, in nats, is large and steady enough to divide by."""
    return abs(float(values.mean())) >= SMALLEST_DIFFERENCE and differs_from_zero(values, documents)


def least_whole(keeps_error: bool) -> float:
    """The smallest KL of which a share is given."""
    return WEAK if keeps_error else NOISE_FLOOR


def resampled(columns: Sequence[Tensor], documents: Tensor, seed: int) -> Sequence[Tensor] | None:
    """Each column's means in the same bootstrap resamples, so that ratios and gaps are paired. None with too few documents."""
    if not _are_enough(documents):
        return None
    sums = _by_document(torch.stack([*columns, torch.ones_like(columns[0])], 1), documents)
    totals = torch.cat([part.to(sums) @ sums for part in _resamples(len(sums), seed).split(_AT_ONCE)])
    return (totals[:, :-1] / totals[:, -1:]).unbind(1)


@lru_cache(2)
def _resamples(documents: int, seed: int) -> Tensor:
    """How often each resample draws each document. All cells of a split share them."""
    generator = torch.Generator().manual_seed(seed)
    counts = torch.zeros(_RESAMPLES, documents, dtype=torch.uint8)
    for part in counts.split(_AT_ONCE):
        part.scatter_add_(1, torch.randint(documents, part.shape, generator=generator), torch.ones_like(part))
    return counts


def ends(name: str, means: Tensor | None) -> dict[str, float | None]:
    """The 95% percentile interval."""
    return {
        f"{name}_{end}": None if means is None else float(means.quantile(level))
        for end, level in _QUANTILES.items()
    }


def intervals(kls: Mapping[str, Tensor], documents: Tensor, seed: int) -> dict[str, float | None]:
    found: Sequence[Tensor | None] = [None] * len(_NAMES)
    whole = kls.get("kl_closed", kls["kl_mean"])
    if means := resampled(
        [kls["kl"], kls["kl_mean"], kls["kl_shuffled"] - kls["kl_centred"], whole], documents, seed
    ):
        kl, kl_mean, gap, base = means
        share = (
            1 - kl / base if whole.mean() >= least_whole("kl_closed" in kls) and base.min() >= 1e-9 else None
        )
        found = kl, kl_mean, share, gap
    return {key: end for pair in zip(_NAMES, found, strict=True) for key, end in ends(*pair).items()}


def share_interval(name: str, hits: Tensor, documents: Tensor) -> dict[str, float | None]:
    """Clopper and Pearson's, at the size that the documents' spread shows. A bootstrap would give 100% no width.

    Where there is no spread, or too few documents to show it, each document counts as one draw. So there always is one.
    """
    share, error = float(hits.mean()), clustered_error(hits, documents) or 0
    size = min(len(hits), share * (1 - share) / error**2) if error > 1e-9 else _like_sized(documents)
    right, wrong = share * size, (1 - share) * size
    return {
        f"{name}_low": float(betaincinv(right, wrong + 1, _QUANTILES["low"])) if right else 0.0,
        f"{name}_high": float(betaincinv(right + 1, wrong, _QUANTILES["high"])) if wrong else 1.0,
    }


def _like_sized(documents: Tensor) -> float:
    """Kish's effective number, since a few long documents outweigh many short ones."""
    return len(documents) ** 2 / int(documents.unique(return_counts=True)[1].square().sum())


def _are_enough(documents: Tensor) -> bool:
    return _like_sized(documents) >= FEWEST_DOCUMENTS


def _by_document(values: Tensor, documents: Tensor) -> Tensor:
    distinct, cluster = documents.unique(return_inverse=True)
    return values.new_zeros(len(distinct), *values.shape[1:], device="cpu").index_add(
        0, cluster, values.cpu()
    )
