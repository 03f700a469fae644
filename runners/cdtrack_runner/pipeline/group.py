"""Cells that are computed together, and what becomes of each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from cdtrack.domain.cells import CellDefinition, TableResult

C = TypeVar("C", bound=CellDefinition)


class Finished(NamedTuple, Generic[C]):
    """A cell with its result, ready to be stored."""

    cell: C
    result: Any  # a `CellResult` for a cell of concepts, and otherwise a `TableResult`
    tensors: Mapping[str, Tensor]  # for the cell's own file


class Group(Generic[C]):
    """Cells of the same kind and target checkpoint, each of which ends by `finish` or by `fail`.

    They also have the same input, budget and settings, except that `behaviour` cells of different tasks are
    grouped.

    In this class the first error ends the whole computation, as `analyze` wants. A worker uses the subclass
    `Claim`, which fails only the cells that an error concerns.
    """

    def __init__(self, cells: Sequence[C], commit: Callable[[Sequence[Finished[C]]], None]) -> None:
        self.first = cells[0]  # for reading what all the cells have in common
        self.open = list(cells)  # the cells that have neither finished nor failed
        self._commit = commit

    def finish(self, finished: Sequence[Finished[C]]) -> None:
        """Stores these cells' results, and takes the cells out of `open`."""
        if finished:
            self._commit(finished)
        self._close([cell for cell, _, _ in finished])

    def fail(self, cells: Sequence[C], error: Exception) -> None:
        raise error

    def attempt(self, compute: Callable[[Sequence[C]], None], cells: Sequence[C]) -> None:
        """Calls `compute`, which runs the target checkpoint and finishes the cells that it is given."""
        compute(cells)

    def finish_one_by_one(self, result_of: Callable[[C], TableResult]) -> None:
        """For cells that have rows and no file. Each is stored as soon as it is computed."""

        def compute(cells: Sequence[C]) -> None:
            for cell in cells:
                self.finish([Finished(cell, result_of(cell), {})])

        self.attempt(compute, self.open)

    def still_open(self, cells: Sequence[C]) -> list[C]:
        return [cell for cell in cells if cell in self.open]

    def _close(self, cells: Sequence[C]) -> None:
        self.open = [cell for cell in self.open if cell not in cells]
