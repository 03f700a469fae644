"""How far a mean over test examples can be trusted. Documents are the independent units."""

from collections.abc import Mapping

import torch
from torch import Tensor

# A KL below this is rounding, and a share of it means nothing.
SMALLEST_KL = 1e-9
_RESAMPLES = 2000
_AT_ONCE = 100
_QUANTILES = {"low": 0.025, "high": 0.975}


def clustered_error(values: Tensor, documents: Tensor) -> float | None:
    """The standard error of the mean."""
    sums = _by_document(values - values.mean(), documents)
    count = len(sums)
    return float((count / (count - 1) * sums.square().sum()).sqrt() / len(values)) if count > 1 else None


def intervals(kls: Mapping[str, Tensor], documents: Tensor, seed: int) -> dict[str, float | None]:
    """Percentile bootstrap, 95%. All quantities use the same resamples, so ratios and gaps are paired."""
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
    share = 1 - kl / kl_mean if kl_mean.min() >= SMALLEST_KL else None
    return {
        f"{name}_{end}": None if values is None or len(sums) < 2 else float(values.quantile(level))
        for name, values in {"kl": kl, "kl_mean": kl_mean, "kl_recovered": share, "shuffle_gap": gap}.items()
        for end, level in _QUANTILES.items()
    }


def _by_document(values: Tensor, documents: Tensor) -> Tensor:
    distinct, cluster = documents.unique(return_inverse=True)
    return values.new_zeros(len(distinct), *values.shape[1:], device="cpu").index_add(
        0, cluster, values.cpu()
    )
