"""What a concept responds to: its strongest train passages, and the distribution of its codes."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdtrack_runner.engine.codes import by_concept, firings
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.positions import Rows

PASSAGES = 5
NEGATIVE_PASSAGES = 3
QUANTILES = (0.99, 0.9, 0.75, 0.5, 0.25, 0.1, 0.01)
BINS = 20


class Strong(NamedTuple):
    """One of the passages in which a concept is strongest."""

    concept: int
    place: int  # this passage's rank among the concept's passages, from 0
    position: int  # the example's index in the train split
    code: float
    start: int  # the token is characters [start, stop) of the passage
    stop: int


class Extreme(NamedTuple):
    """One of the train examples with a concept's highest or lowest codes. `place` and `position` are as in `Strong`."""

    concept: int
    extreme: str  # "highest" or "lowest"
    place: int
    position: int
    code: float


class Profile(NamedTuple):
    """The distribution of a concept's train codes.

    `frequency` and `mean` count all rows, and the rest only non-zero codes.
    """

    concept: int
    frequency: float
    mean: float
    lowest: float
    highest: float
    histogram: list[int]  # in equal bins from the lowest to the highest
    # Sample rows, from the highest code down. Each has its quantile, its code, its example's index, and its token's
    # characters [start, stop) in the passage.
    quantiles: list[float]
    codes: list[float]
    positions: list[int]
    starts: list[int]
    stops: list[int]


def strongest(dictionary: AnyDictionary, train: Batch, spans: Tensor | None = None) -> list[Strong]:
    """Each concept's train examples with the largest positive codes, or the most negative if it has none.

    At all positions, `spans` (n, T, 2) says where each token lies in its passage.
    """
    passages, examples, token_spans = [], _examples(train), _spans(train, spans)
    for concept, rows, codes in firings(dictionary.codes["train"]):
        signed = codes if codes.max() > 0 else -codes
        passages += [
            Strong(concept, place, int(examples[rows[i]]), float(codes[i]), *token_spans[rows[i]].tolist())
            for place, i in enumerate(_top_rows(signed, examples[rows]))
            if signed[i] > 0
        ]
    return passages


def extremes(dictionary: AnyDictionary, train: Batch, concepts: Collection[int]) -> list[Extreme]:
    """The train examples at both ends of these concepts' codes. A constant code has none."""
    table, examples = by_concept(dictionary.codes["train"])[:, list(concepts)].toarray().T, _examples(train)
    return [
        Extreme(concept, extreme, place, int(examples[row]), float(codes[row]))
        for concept, codes in zip(concepts, table, strict=True)
        if codes.max() > codes.min()
        for extreme, sign in (("highest", 1), ("lowest", -1))
        for place, row in enumerate(_top_rows(sign * codes, examples))
    ]


def profiles(dictionary: AnyDictionary, train: Batch, spans: Tensor | None = None) -> list[Profile]:
    """A profile of each concept that fires on train."""
    all_profiles, examples, token_spans = [], _examples(train), _spans(train, spans)
    for concept, rows, values in firings(dictionary.codes["train"]):
        order = values.argsort(kind="stable")
        rows, codes, last = rows[order], values[order].astype(float), len(order) - 1
        lowest = [rank for rank in _top_rows(-codes, examples[rows])[:NEGATIVE_PASSAGES] if codes[rank] < 0]
        ranks = np.array(sorted({*(round(share * last) for share in QUANTILES), *lowest}, reverse=True))
        bins = ((codes - codes[0]) / (codes[-1] - codes[0] or 1) * BINS).astype(int).clip(max=BINS - 1)
        summary = len(codes) / len(examples), codes.sum() / len(examples), codes[0], codes[-1]
        lists = (
            np.bincount(bins, minlength=BINS),
            (ranks + 0.5) / len(codes),
            codes[ranks],
            examples[rows[ranks]],
            *token_spans[rows[ranks]].T,
        )
        all_profiles.append(Profile(concept, *map(float, summary), *(array.tolist() for array in lists)))  # type: ignore[arg-type]
    return all_profiles


def _examples(train: Batch) -> np.ndarray:
    """The example that each row belongs to."""
    return Rows(train.changed, train.position.device).repeated(torch.arange(len(train))).numpy()


def _spans(train: Batch, spans: Tensor | None) -> np.ndarray:
    """(rows, 2): where each row's token starts and stops in its passage."""
    if spans is not None:
        return train.at_changed(spans).numpy()
    # An answer of several tokens gives its example several rows, and the passage holds only the prompt.
    return torch.stack([train.start, train.stop], 1).numpy()[_examples(train)]


def _top_rows(codes: np.ndarray, examples: np.ndarray) -> list[int]:
    """The indices of the `PASSAGES` largest codes, largest first, with at most one from each example."""
    row_of_example: dict[int, int] = {}
    for row in (-codes).argsort(kind="stable"):
        row_of_example.setdefault(examples[row], int(row))
        if len(row_of_example) == PASSAGES:
            break
    return list(row_of_example.values())
