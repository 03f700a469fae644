"""Choosing K, the number of concepts (the "budget"), from the intrinsic dimension of the activations."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_FEWEST_POINTS = 10
# Points closer than this share of their typical length count as one. Equal inputs in different batches give
# activations that differ by rounding.
_SAME_POINT = 1e-6
_ROWS = 1024
_MOST_TOKENS = 4096


@dataclass(frozen=True)
class ConceptCount:
    """K, and the bounds within which the intrinsic dimension was clamped to choose it."""

    k: int
    low: int
    high: int


def twonn(activations: Tensor) -> float | None:
    """The TwoNN dimension (Facco et al., 2017); None if too few points are distinct."""
    points = activations.double()
    tolerance = _SAME_POINT * points.square().sum(1).mean().sqrt()
    points = points - points.mean(0)
    # True for each point that equals an earlier one. TwoNN divides by the distance to the nearest neighbour.
    repeats = [
        (torch.cdist(part, points) <= tolerance).tril(index * _ROWS - 1).any(1)
        for index, part in enumerate(points.split(_ROWS))
    ]
    points = points[~torch.cat(repeats)]
    if len(points) < _FEWEST_POINTS:
        return None
    # Column 0 is each point's distance to itself, and columns 1 and 2 are those to its two nearest neighbours.
    nearest = torch.cat(
        [torch.cdist(part, points).topk(3, largest=False).values for part in points.split(_ROWS)]
    )
    # The dimension is the slope of -log(1 - F) against the log of the distances' ratio, where F is the ratio's
    # empirical distribution. The largest tenth of the ratios is left out, as Facco et al. do.
    x = (nearest[:, 2] / nearest[:, 1]).log().sort().values[: int(0.9 * len(points))]
    y = -torch.log1p(-torch.arange(1, len(x) + 1).to(x) / len(points))
    # Points on a lattice have ratios of 1, and no slope.
    return float(x @ y / (x @ x)) if x.max() > 1e-6 else None


def dimension(activations: Tensor, all_positions: bool) -> float | None:
    """The intrinsic dimension. At all positions it is that of a sample, since the cost is quadratic."""
    if not all_positions:
        return twonn(activations)
    rows = torch.randperm(len(activations), generator=torch.Generator().manual_seed(0))[:_MOST_TOKENS]
    return twonn(activations[rows.to(activations.device)])


def choose(dimensions: Iterable[float | None], width: int, train_size: int) -> ConceptCount:
    """K is twice the sites' median dimension, after that is clamped to between 1/16 and 1/4 of the width.

    K is never more than half the number of train rows.
    """
    low = math.ceil(width / 16)
    high = max(low, width // 4)
    known = [dimension for dimension in dimensions if dimension is not None]
    dimension = math.ceil(statistics.median(known)) if known else low
    return ConceptCount(min(2 * min(max(dimension, low), high), train_size // 2), low, high)
