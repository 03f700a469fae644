"""Sparse codes, and statistics that are the same for dense and sparse ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from cdtrack_runner.engine.examples import MEAN
from cdtrack_runner.engine.tables import column_means, sent


@dataclass(frozen=True, eq=False)
class SparseCodes:
    """A table of codes (rows, K), stored by its non-zero entries as in the CSR format.

    Row i has the entries from `starts[i]` up to `starts[i + 1]`.
    """

    k: int
    starts: Tensor  # (rows + 1,)
    concepts: Tensor  # (entries,)
    values: Tensor  # (entries,)
    # (rows,): some autoencoders normalise each activation a first. The codes then describe (a - shift) / scale.
    scale: Tensor
    shift: Tensor

    @staticmethod
    def of(dense: Tensor, scale: Tensor, shift: Tensor) -> "SparseCodes":
        rows, concepts = dense.nonzero(as_tuple=True)
        starts = torch.searchsorted(rows.contiguous(), torch.arange(len(dense) + 1, device=dense.device))
        return SparseCodes(dense.shape[1], starts, concepts.int(), dense[rows, concepts], scale, shift)

    @staticmethod
    def joined(parts: Sequence["SparseCodes"]) -> "SparseCodes":
        lengths = torch.cat([parts[0].starts[:1], *(part.starts.diff() for part in parts)])
        rest = (torch.cat([getattr(part, name) for part in parts]) for name in _TENSORS[1:])
        return SparseCodes(parts[0].k, lengths.cumsum(0), *rest)

    def __len__(self) -> int:
        return len(self.scale)

    def __getitem__(self, rows: slice) -> "SparseCodes":
        first, stop, _ = rows.indices(len(self))
        starts = self.starts[first : stop + 1]
        entries = slice(self._starts_on_host[first], self._starts_on_host[stop])
        return SparseCodes(
            self.k,
            starts - starts[0],
            self.concepts[entries],
            self.values[entries],
            self.scale[rows],
            self.shift[rows],
        )

    @cached_property
    def _starts_on_host(self) -> list[int]:
        return self.starts.tolist()

    def to(self, device: torch.device) -> "SparseCodes":
        return SparseCodes(self.k, *(sent(getattr(self, name), device) for name in _TENSORS))

    def pack(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}.{name}": getattr(self, name) for name in _TENSORS}

    @staticmethod
    def unpack(tensors: Mapping[str, Tensor], prefix: str, k: int) -> "SparseCodes":
        return SparseCodes(k, *(tensors[f"{prefix}.{name}"] for name in _TENSORS))

    @property
    def rows(self) -> Tensor:
        """(entries,): the row of each entry."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.values))

    def to_dense(self) -> Tensor:
        return self.values.new_zeros(len(self), self.k).index_put(
            (self.rows, self.concepts.long()), self.values
        )

    def product(self, matrix: Tensor, gates: Tensor | None = None) -> Tensor:
        """(gates ⊙ codes) @ matrix"""
        values = self.values if gates is None else self.values * gates.index_select(0, self.concepts)
        return self._weighted_sums(matrix, values)

    @torch.enable_grad()
    def dots(self, by_row: Tensor, by_concept: Tensor) -> Tensor:
        """(entries,): `by_row @ by_concept.T`, computed only where this table has an entry.

        `by_row` is (rows, d) and `by_concept` is (K, d). Autograd does the work, since the result equals the
        gradient of `product(by_concept)` with respect to the values.
        """
        values = self.values.to(by_concept).detach().requires_grad_()
        return torch.autograd.grad(self._weighted_sums(by_concept, values), values, by_row.to(by_concept))[0]

    def minus(self, other: "SparseCodes") -> "SparseCodes":
        """These codes less `other`. Both are multiplied by their scales first, so the result has a scale of 1.

        `other` has as many rows, or a single row that is subtracted from each. A concept that fires in both gets
        two entries in its row.
        """
        if len(other) != len(self):
            count = len(self)
            starts = torch.arange(count + 1, device=self.starts.device) * len(other.values)
            other = SparseCodes(
                self.k, starts, *(getattr(other, name).repeat(count) for name in _TENSORS[1:])
            )
        order = torch.cat([self.rows, other.rows]).argsort(stable=True)
        values = torch.cat([self.values * self.scale[self.rows], -other.values * other.scale[other.rows]])
        concepts = torch.cat([self.concepts, other.concepts])
        units = torch.ones_like(self.scale), torch.zeros_like(self.shift)
        return SparseCodes(self.k, self.starts + other.starts, concepts[order], values[order], *units)

    def restored(self, decoded: Tensor) -> Tensor:
        """Undoes the autoencoder's normalisation on decoded activations (rows, d)."""
        return decoded * self.scale[:, None] + self.shift[:, None]

    def _weighted_sums(self, matrix: Tensor, values: Tensor) -> Tensor:
        return embedding_bag(
            self.concepts.long(), matrix, self.starts[:-1], mode="sum", per_sample_weights=values.to(matrix)
        )


_TENSORS = [field.name for field in fields(SparseCodes)][1:]

Codes = Tensor | SparseCodes


def means(codes: Codes, of: Callable[[Tensor], Tensor] = lambda values: values) -> Tensor:
    """(K,) in float64: each concept's mean of `of(code)`, where `of` must take zero to zero."""
    if isinstance(codes, Tensor):
        return column_means(codes, of)
    sums = torch.zeros(codes.k, dtype=torch.float64).index_add(
        0, codes.concepts.cpu(), of(codes.values.cpu().double())
    )
    return sums.to(codes.values.device) / len(codes)


def frequencies(codes: Codes) -> Tensor:
    """(K,): the share of rows in which each concept fires."""
    return means(codes, lambda values: (values != 0).double())


def fire_on_calibration(codes: Mapping[str, Codes]) -> Tensor:
    """(K,): true for the concepts that fire on the calibration split, or on the ablation that replaces it.

    The ablation's codes are those of "counterfactual.calibration" if there are any, or else those of the mean.
    """
    names = [name for name in codes if name.endswith("calibration")]
    names += [MEAN] * (MEAN in codes and len(names) == 1)
    return torch.stack([frequencies(codes[name]).cpu() for name in names]).any(0)


def by_concept(codes: Codes) -> scipy.sparse.csc_array:
    """The codes as a CSC matrix (rows, K), from which one concept's column is quick to read."""
    if isinstance(codes, Tensor):
        return scipy.sparse.csc_array(codes.cpu().numpy())
    parts = (part.cpu().numpy() for part in (codes.values, codes.concepts, codes.starts))
    return scipy.sparse.csr_array(tuple(parts), shape=(len(codes), codes.k)).tocsc()


def firings(codes: Codes) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each concept that fires, with the rows where it does and its codes there."""
    table = by_concept(codes)
    for concept in np.diff(table.indptr).nonzero()[0].tolist():
        entries = slice(*table.indptr[concept : concept + 2])
        yield concept, table.indices[entries], table.data[entries]
