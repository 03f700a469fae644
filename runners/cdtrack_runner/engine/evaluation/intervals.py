"""How far a mean over test examples can be trusted. Documents are the independent units."""

from collections.abc import Mapping

import torch
from torch import Tensor

# Rounding alone gives an unchanged activation of Pythia half this KL, so a share of less means nothing.
NOISE_FLOOR = 1e-7
# With fewer, an interval that claims 95% would miss far too often.
FEWEST_DOCUMENTS = 10
_RESAMPLES = 2000
_AT_ONCE = 100
_NAMES = ("kl", "kl_mean", "kl_recovered", "shuffle_gap")
_QUANTILES = {"low": 0.025, "high": 0.975}


def clustered_error(values: Tensor, documents: Tensor) -> float | None:
    """The standard error of the mean."""
    if not _are_enough(documents):
        return None
    sums = _by_document(values - values.mean(), documents)
    count = len(sums)
    return float((count / (count - 1) * sums.square().sum()).sqrt() / len(values))


def intervals(kls: Mapping[str, Tensor], documents: Tensor, seed: int) -> dict[str, float | None]:
    """Percentile bootstrap, 95%. All quantities use the same resamples, so ratios and gaps are paired."""
    if not _are_enough(documents):
        return {f"{name}_{end}": None for name in _NAMES for end in _QUANTILES}
    gap = kls["kl_shuffled"] - kls["kl_centred"]
    sums = _by_document(torch.stack([kls["kl"], kls["kl_mean"], gap, torch.ones_like(gap)], 1), documents)
    generator = torch.Generator().manual_seed(seed)
    totals = torch.cat(
        [
            sums[torch.randint(len(sums), (_AT_ONCE, len(sums)), generator=generator)].sum(1)
            for _ in range(_RESAMPLES // _AT_ONCE)
        ]
    )
    kl, kl_mean, gap = (totals[:, :3] / totals[:, 3:]).T
    share = 1 - kl / kl_mean if kls["kl_mean"].mean() >= NOISE_FLOOR and kl_mean.min() >= 1e-9 else None
    return {
        f"{name}_{end}": None if values is None else float(values.quantile(level))
        for name, values in zip(_NAMES, (kl, kl_mean, share, gap), strict=True)
        for end, level in _QUANTILES.items()
    }


def _are_enough(documents: Tensor) -> bool:
    """By Kish's effective number, since a few long documents outweigh many short ones."""
    sizes = documents.unique(return_counts=True)[1]
    return len(documents) ** 2 >= FEWEST_DOCUMENTS * int(sizes.square().sum())


def _by_document(values: Tensor, documents: Tensor) -> Tensor:
    distinct, cluster = documents.unique(return_inverse=True)
    return values.new_zeros(len(distinct), *values.shape[1:], device="cpu").index_add(
        0, cluster, values.cpu()
    )
