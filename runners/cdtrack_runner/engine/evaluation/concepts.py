"""What a concept responds to, and which concept of another checkpoint it continues."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Dictionary
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.positions import Rows
from cdtrack_runner.engine.tables import column_means, pieces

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


def strongest(dictionary: Dictionary, train: Batch, spans: Tensor | None = None) -> list[Strong]:
    """Each concept's train examples with the largest positive codes, or the most negative if it has none.

    At all positions, `spans` (n, T, 2) says where each token lies in its passage.
    """
    spans = torch.stack([train.start, train.stop], 1) if spans is None else train.at_changed(spans)
    found, examples = [], _examples(train)
    for concept, codes in enumerate(dictionary.codes["train"].cpu().T):
        sign = 1 if codes.max() > 0 else -1
        found += [
            Strong(concept, place, examples[row], float(codes[row]), *spans[row].tolist())
            for place, row in enumerate(_leading(sign * codes, examples))
            if sign * codes[row] > 0
        ]
    return found


def extremes(dictionary: Dictionary, train: Batch, concepts: Iterable[int]) -> list[Extreme]:
    """The train examples at both ends of these concepts' codes. A constant code has none."""
    codes, examples = dictionary.codes["train"].cpu().T, _examples(train)
    return [
        Extreme(concept, extreme, place, examples[row], float(codes[concept, row]))
        for concept in concepts
        if codes[concept].max() > codes[concept].min()
        for extreme, sign in (("highest", 1), ("lowest", -1))
        for place, row in enumerate(_leading(sign * codes[concept], examples))
    ]


def _examples(train: Batch) -> list[int]:
    """Of each row."""
    return Rows(train.changed, train.position.device).repeated(torch.arange(len(train))).tolist()


def _leading(codes: Tensor, examples: list[int]) -> list[int]:
    """The rows with the largest codes, and no two of one example."""
    rows: dict[int, int] = {}
    for row in codes.argsort(descending=True, stable=True).tolist():
        rows.setdefault(examples[row], row)
        if len(rows) == PASSAGES:
            break
    return list(rows.values())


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

    first, second = first.cpu(), second.cpu()
    means = [column_means(codes) for codes in (first, second)]

    def spread(codes: Tensor, mean: Tensor) -> Tensor:
        deviation = column_means(codes, lambda rows: (rows - mean).square()).sqrt()
        return torch.where(deviation > 1e-6 * column_means(codes, torch.square).sqrt(), deviation, torch.nan)

    products = sum(
        (first[rows].double() - means[0]).T @ (second[rows].double() - means[1])
        for rows in pieces(len(first))
    )
    return (products / len(first) / spread(first, means[0])[:, None] / spread(second, means[1])).clamp(-1, 1)
