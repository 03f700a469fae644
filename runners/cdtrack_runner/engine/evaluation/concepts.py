"""What a concept responds to, and which concept of another checkpoint it continues."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Dictionary
from cdtrack_runner.engine.examples import Batch

PASSAGES = 5


class Strong(NamedTuple):
    concept: int
    place: int
    position: int
    code: float
    start: int
    stop: int


class Extreme(NamedTuple):
    concept: int
    extreme: str  # "highest" or "lowest"
    place: int
    position: int
    code: float


class Pair(NamedTuple):
    earlier_concept: int
    later_concept: int
    flipped: bool
    train_correlation: float
    correlation: float | None


def strongest(dictionary: Dictionary, train: Batch) -> list[Strong]:
    """Each concept's train examples with the largest positive codes, or the most negative if it has none."""
    codes = dictionary.codes["train"].cpu().T
    rows = (codes * torch.where(codes.amax(1, keepdim=True) > 0, 1, -1)).argsort(descending=True, stable=True)
    codes = codes.gather(1, rows)
    start, stop = train.start.tolist(), train.stop.tolist()
    return [
        Strong(concept, place, row, code, start[row], stop[row])
        for concept, top in enumerate(
            zip(codes[:, :PASSAGES].tolist(), rows[:, :PASSAGES].tolist(), strict=True)
        )
        for place, (code, row) in enumerate(zip(*top, strict=True))
        if code * top[0][0] > 0
    ]


def extremes(dictionary: Dictionary, concepts: Iterable[int]) -> list[Extreme]:
    """The train examples at both ends of these concepts' codes. A constant code has none."""
    codes = dictionary.codes["train"].cpu().T
    return [
        Extreme(concept, extreme, place, row, float(codes[concept, row]))
        for concept in concepts
        if codes[concept].max() > codes[concept].min()
        for extreme in ("highest", "lowest")
        for place, row in enumerate(
            codes[concept].argsort(descending=extreme == "highest", stable=True)[:PASSAGES].tolist()
        )
    ]


def match(earlier: Dictionary, later: Dictionary) -> list[Pair]:
    """The one-to-one pairing with the largest total correlation on train. Constant codes stay unpaired.

    A linear method's signs are free, so there a pair may be flipped. That too is decided on train.
    """
    train, test = (_correlations(earlier.codes[split], later.codes[split]) for split in ("train", "test"))
    sign = torch.where((train < 0) & (earlier.encoder is not None), -1, 1)
    train, test = train * sign, test * sign
    rows, columns = (train.isfinite().any(axis).nonzero()[:, 0] for axis in (1, 0))
    chosen = linear_sum_assignment(train[rows][:, columns].numpy(), maximize=True)
    return [
        Pair(
            i, j, bool(sign[i, j] < 0), float(train[i, j]), None if test[i, j].isnan() else float(test[i, j])
        )
        for i, j in zip(rows[chosen[0]].tolist(), columns[chosen[1]].tolist(), strict=True)
    ]


def _correlations(first: Tensor, second: Tensor) -> Tensor:
    """(K, K); NaN where a code is constant to within rounding."""

    def unit(codes: Tensor) -> Tensor:
        values = codes.cpu().double()
        centred = values - values.mean(0)
        length = centred.norm(dim=0)
        return centred / torch.where(length > 1e-6 * values.norm(dim=0), length, torch.nan)

    return (unit(first).T @ unit(second)).clamp(-1, 1)
