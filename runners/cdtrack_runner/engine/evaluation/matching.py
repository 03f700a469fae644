"""Pairing the concepts of two checkpoints, by how their codes correlate on the same examples."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from torch import Tensor

from cdtrack_runner.engine import codes as any_codes
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary, Dictionary
from cdtrack_runner.engine.tables import column_means, pieces

# A sparse concept's partner is sought among this many that correlate most with it.
CANDIDATES = 8
_CONCEPTS_AT_ONCE = 256


class Pair(NamedTuple):
    earlier_concept: int
    later_concept: int
    flipped: bool  # whether the later concept is the earlier one with the opposite sign
    train_correlation: float
    correlation: float | None  # on test; None if a code is constant there


def match(earlier: AnyDictionary, later: AnyDictionary) -> list[Pair]:
    """The one-to-one pairing with the largest total correlation on train. Constant codes stay unpaired."""
    if isinstance(earlier, Dictionary) and isinstance(later, Dictionary):
        return _match_dense(earlier, later)
    assert isinstance(earlier, SparseDictionary)
    assert isinstance(later, SparseDictionary)
    return _match_sparse(earlier, later)


def _match_dense(earlier: Dictionary, later: Dictionary) -> list[Pair]:
    """A linear method's signs are arbitrary, so its concepts may pair with a flipped sign. Train decides that too."""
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


class _Columns:
    """Sparse codes, each concept's divided by its standard deviation."""

    def __init__(self, codes: any_codes.SparseCodes) -> None:
        mean, square = (any_codes.means(codes, of).numpy() for of in (torch.clone, torch.square))
        self.varies = square - mean**2 > 1e-12 * square
        scale = self.varies / np.sqrt(np.where(self.varies, square - mean**2, 1))
        self.table = (any_codes.by_concept(codes).astype(float) @ scipy.sparse.diags_array(scale)).tocsc()
        self.mean = mean * scale

    def correlations(self, own: np.ndarray, other: "_Columns", theirs: np.ndarray) -> np.ndarray:
        """The correlation of concept `own[i]` here with concept `theirs[i]` of `other`; NaN where a code is constant."""
        products = (self.table[:, own] * other.table[:, theirs]).sum(0) / self.table.shape[0]
        correlations = (products - self.mean[own] * other.mean[theirs]).clip(-1, 1)
        return np.where(self.varies[own] & other.varies[theirs], correlations, np.nan)


def _match_sparse(earlier: SparseDictionary, later: SparseDictionary) -> list[Pair]:
    """Where one autoencoder serves both checkpoints, each concept's partner is itself."""
    first, second = (_Columns(dictionary.codes["train"]) for dictionary in (earlier, later))
    if torch.equal(earlier.atoms, later.atoms):
        earlier_concepts = later_concepts = (first.varies & second.varies).nonzero()[0]
    else:
        earlier_concepts, later_concepts = _assigned(first, second)
    train = first.correlations(earlier_concepts, second, later_concepts)
    test = _Columns(earlier.codes["test"]).correlations(
        earlier_concepts, _Columns(later.codes["test"]), later_concepts
    )
    return [
        Pair(i, j, False, on_train, None if np.isnan(on_test) else on_test)
        for i, j, on_train, on_test in zip(
            *(array.tolist() for array in (earlier_concepts, later_concepts, train, test)), strict=True
        )
    ]


def _assigned(first: _Columns, second: _Columns) -> tuple[np.ndarray, np.ndarray]:
    """The best one-to-one pairing, as the indices of the earlier concepts and those of their later partners.

    Sparse codes are never negative, so only concepts that fire together can correlate above 0. Only those are
    compared, which avoids a dense K x K matrix.
    """
    (count, k), by_row, parts = second.table.shape, first.table.tocsr(), []
    for concepts in pieces(k, _CONCEPTS_AT_ONCE):
        together = (second.table[:, concepts].T @ by_row).tocoo()
        later, earlier = together.row + concepts.start, together.col
        correlation = together.data / count - second.mean[later] * first.mean[earlier]
        order = np.lexsort((earlier, -correlation, later))
        rank = np.arange(len(order)) - np.searchsorted(later[order], later[order])
        best = order[(rank < CANDIDATES) & (correlation[order] > 0)]
        parts.append((later[best], earlier[best], correlation[best]))
    # Each later concept also gets a dummy partner with a correlation of 0, so that it may stay unpaired. The costs
    # are whole numbers, since rounding errors can make the solver cycle.
    width = first.table.shape[1]
    rows, columns, gains = map(
        np.concatenate, zip(*parts, (np.arange(k), width + np.arange(k), np.zeros(k)), strict=True)
    )
    costs = scipy.sparse.csr_array(
        (np.rint(1e6 * (2 - gains)), (rows.astype("int32"), columns.astype("int32"))), shape=(k, width + k)
    )
    later, earlier = min_weight_full_bipartite_matching(costs)
    return earlier[earlier < width], later[earlier < width]
