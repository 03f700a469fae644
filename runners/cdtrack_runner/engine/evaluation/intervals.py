"""95% confidence intervals for means over test examples.

The independent units are documents, since the examples of one document are correlated. For a task, a "document" is
a group of related prompts.

An interval begins as the middle 95% of a bootstrap over documents. That alone is too narrow: KLs have a long tail,
and a sample that misses the tail has no resample that shows it. Each end is therefore moved away from the estimate,
and further if there are few documents. `python -m benchmarks.coverage` measures how often the result holds the true
value.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import torch
from scipy.special import betaincinv, stdtrit
from torch import Tensor

# No share of a KL is reported if that KL is below this. In Pythia, rounding alone gives an unchanged activation
# half of it.
NOISE_FLOOR = 1e-7
# A site whose kl_mean is below this is flagged as weak. With the error kept, kl_recovered is a share of kl_closed
# instead. That has no such flag, so below this value the share is not reported.
WEAK = 1e-3
# The smallest mean difference that may be divided by, in nats. Rounding moves a logit by up to a tenth of this, and
# does so consistently enough to pass a test of significance.
SMALLEST_DIFFERENCE = 1e-3
# Fewer documents get no interval: one with 95% coverage would be too wide to say anything.
FEWEST_DOCUMENTS = 10
# With n documents, an end moves to 1 + c / n^(2/3) times its distance from the estimate. KLs and single concepts'
# effects have long tails, and a task's logit differences have short ones.
_C_LONG_TAIL, _C_SHORT_TAIL = 9, 4
_RESAMPLES, STORED_RESAMPLES = 2000, 200
# The bootstrap's draws take a byte for each document and resample. They are cached for up to this many documents.
# With more, they are drawn again each time, a part at a time.
_MOST_KEPT_DOCUMENTS, _DRAWS_AT_ONCE = 2048, 2**18
_LOW, _HIGH = 0.025, 0.975

Ends = tuple[float | None, float | None]
_NO_ENDS = None, None


def clustered_error(values: Tensor, documents: Tensor) -> float | None:
    """The standard error of the mean, clustered by document. None with too few documents."""
    return _error(values, documents) if _are_enough(documents) else None


def differs_from_zero(values: Tensor, documents: Tensor) -> bool:
    """Whether the mean differs from zero, by a two-sided t-test at 5% with the documents as units.

    Unlike a bootstrap, the t-test also works with few documents.
    """
    if (count := len(documents.unique())) < 2:
        return False
    return abs(float(values.mean())) > stdtrit(count - 1, _HIGH) * _error(values, documents)


def is_clear(values: Tensor, documents: Tensor) -> bool:
    """Whether a mean difference, in nats, is large and steady enough to divide by."""
    return abs(float(values.mean())) >= SMALLEST_DIFFERENCE and differs_from_zero(values, documents)


def least_whole(keeps_error: bool) -> float:
    """The smallest baseline KL for which kl_recovered, a share of that KL, is reported."""
    return WEAK if keeps_error else NOISE_FLOOR


def intervals(kls: Mapping[str, Tensor], documents: Tensor, seed: int) -> dict[str, float | None]:
    """A cell's intervals of kl, kl_mean, kl_recovered and shuffle_gap, from each example's KLs."""
    whole = kls.get("kl_closed", kls["kl_mean"])
    has_share = whole.mean() >= least_whole("kl_closed" in kls)
    return {
        **kl_interval("kl", kls["kl"], documents, seed),
        **kl_interval("kl_mean", kls["kl_mean"], documents, seed),
        **_named("kl_recovered", _recovered(kls["kl"], whole, documents, seed) if has_share else _NO_ENDS),
        **mean_interval("shuffle_gap", kls["kl_shuffled"] - kls["kl_centred"], documents, seed),
    }


def kl_interval(name: str, values: Tensor, documents: Tensor, seed: int) -> dict[str, float | None]:
    """`name_low` and `name_high`, for the mean of values that are never negative.

    Both are None with too few documents.
    """
    if not (means := resampled([values], documents, seed)):
        return _named(name, _NO_ENDS)
    return _named(name, _widened_by_ratio(values.mean(), means[0], _stretch(documents, _C_LONG_TAIL)))


def mean_interval(
    name: str, values: Tensor, documents: Tensor, seed: int, long_tail: bool = True
) -> dict[str, float | None]:
    """`name_low` and `name_high`, for the mean of values of either sign. Both are None with too few documents."""
    if not (means := resampled([values], documents, seed)):
        return _named(name, _NO_ENDS)
    stretch = _stretch(documents, _C_LONG_TAIL if long_tail else _C_SHORT_TAIL)
    return _named(name, _widened(values.mean(), means[0], stretch))


def ratio_interval(
    name: str, part: Tensor, whole: Tensor, documents: Tensor, seed: int
) -> dict[str, float | None]:
    """The interval of mean(part) / mean(whole), for logit differences. Its ends are None unless `whole` `is_clear`."""
    means = resampled([part, whole], documents, seed)
    if not (means and means[1].all() and is_clear(whole, documents)):
        return _named(name, _NO_ENDS)
    stretch = _stretch(documents, _C_SHORT_TAIL)
    return _named(name, _widened(part.mean() / whole.mean(), means[0] / means[1], stretch))


def share_interval(name: str, hits: Tensor, documents: Tensor) -> dict[str, float | None]:
    """The interval of a proportion, such as an accuracy. `hits` is 1 or 0 for each example.

    It is Clopper and Pearson's, since a bootstrap would give an accuracy of 100% an interval of no width. The
    sample size is the effective one, which the clustered standard error implies. If that error is zero or unknown,
    each document counts as one draw. So this interval always exists.
    """
    share, error = float(hits.mean()), clustered_error(hits, documents) or 0
    size = min(len(hits), share * (1 - share) / error**2) if error > 1e-9 else _effective_documents(documents)
    right, wrong = share * size, (1 - share) * size
    low = float(betaincinv(right, wrong + 1, _LOW)) if right else 0.0
    high = float(betaincinv(right + 1, wrong, _HIGH)) if wrong else 1.0
    return _named(name, (low, high))


def _recovered(kl: Tensor, whole: Tensor, documents: Tensor, seed: int) -> Ends:
    """The interval of kl_recovered, which is 1 - mean(kl) / mean(whole)."""
    means = resampled([kl, whole], documents, seed)
    if not means or means[1].min() < 1e-9:
        return _NO_ENDS
    least_lost, most_lost = _widened_by_ratio(
        kl.mean() / whole.mean(), means[0] / means[1], _stretch(documents, _C_LONG_TAIL)
    )
    return 1 - most_lost, 1 - least_lost


def _named(name: str, ends: Ends) -> dict[str, float | None]:
    return {f"{name}_low": ends[0], f"{name}_high": ends[1]}


def _stretch(documents: Tensor, c: float) -> float:
    """The factor by which an interval's ends are moved away from the estimate."""
    return 1 + c / _effective_documents(documents) ** (2 / 3)


def _widened(estimate: Tensor, resamples: Tensor, stretch: float) -> tuple[float, float]:
    """The resamples' middle 95%, with each end `stretch` times as far from the estimate."""
    centre = float(estimate)
    low, high = (centre + stretch * (end - centre) for end in _percentiles(resamples))
    return low, high


def _widened_by_ratio(estimate: Tensor, resamples: Tensor, stretch: float) -> tuple[float, float]:
    """Like `_widened`, but on a logarithmic scale, so that no end falls below zero."""
    centre = float(estimate)
    low, high = (centre * (end / centre) ** stretch if centre else end for end in _percentiles(resamples))
    return low, high


def _percentiles(resamples: Tensor) -> list[float]:
    return resamples.quantile(resamples.new_tensor([_LOW, _HIGH])).tolist()


def resampled(columns: Sequence[Tensor], documents: Tensor, seed: int) -> Sequence[Tensor] | None:
    """Each column's means in the same bootstrap resamples, so that ratios are paired. None with too few documents."""
    if not _are_enough(documents):
        return None
    sums = _by_document(torch.stack([*columns, torch.ones_like(columns[0])], 1), documents)
    draws = (_kept_draws if len(sums) <= _MOST_KEPT_DOCUMENTS else _draws)(len(sums), seed)
    # Filled in place: small results that are kept between the large draws would keep malloc from reusing their memory.
    totals, start = sums.new_empty(_RESAMPLES, sums.shape[1]), 0
    for part in draws:
        totals[start : start + len(part)] = part.to(sums) @ sums
        start += len(part)
    return (totals[:, :-1] / totals[:, -1:]).unbind(1)


def resampled_means(values: Tensor, documents: Tensor, seed: int) -> list[float] | None:
    """The mean in each of `STORED_RESAMPLES` bootstrap resamples, for the database. None with too few documents.

    Their spread is widened as an interval's is. Equal documents and seeds give the same resamples, so resample i of
    one checkpoint can be paired with resample i of another.
    """
    if not (means := resampled([values.double()], documents, seed)):
        return None
    centre = float(values.double().mean())
    return (centre + _stretch(documents, _C_SHORT_TAIL) * (means[0][:STORED_RESAMPLES] - centre)).tolist()


def _draws(documents: int, seed: int) -> Iterator[Tensor]:
    """How often each resample draws each document: (resamples, documents), in parts."""
    generator, at_once = torch.Generator().manual_seed(seed), max(1, _DRAWS_AT_ONCE // documents)
    for start in range(0, _RESAMPLES, at_once):
        drawn = torch.randint(documents, (min(at_once, _RESAMPLES - start), documents), generator=generator)
        counts = torch.zeros_like(drawn, dtype=torch.uint8)
        yield counts.scatter_add_(1, drawn, torch.ones_like(counts))


@lru_cache(2)
def _kept_draws(documents: int, seed: int) -> tuple[Tensor, ...]:
    """`_draws`, cached, since all cells of a split use the same ones."""
    return tuple(_draws(documents, seed))


def _error(values: Tensor, documents: Tensor) -> float:
    sums = _by_document(values - values.mean(), documents)
    count = len(sums)
    return float((count / (count - 1) * sums.square().sum()).sqrt() / len(values))


def _effective_documents(documents: Tensor) -> float:
    """Kish's effective number of documents. It is below their count if a few long ones hold most of the examples."""
    return len(documents) ** 2 / int(documents.unique(return_counts=True)[1].square().sum())


def _are_enough(documents: Tensor) -> bool:
    return _effective_documents(documents) >= FEWEST_DOCUMENTS


def _by_document(values: Tensor, documents: Tensor) -> Tensor:
    distinct, cluster = documents.unique(return_inverse=True)
    return values.new_zeros(len(distinct), *values.shape[1:], device="cpu").index_add(
        0, cluster, values.cpu()
    )
