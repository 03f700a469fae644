"""Dividing a split into chunks of examples that fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from cdtrack_runner.engine import positions, tables
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention.memory import Limits

Item = TypeVar("Item")

# The batch size for the fits in `fixed_head` and `transfer`, and for passes whose result does not depend on it.
BATCH_SIZE = 32


class Split:
    """The examples of train, calibration or test, and which rows of a table belong to each."""

    def __init__(self, name: str, examples: Batch, device: torch.device) -> None:
        self.name, self.examples, self.device = name, examples, device
        self.changed = positions.Rows(examples.changed, device)
        self.measured = positions.Rows(examples.measured, device)

    def __len__(self) -> int:
        return len(self.examples)

    @cached_property
    def gold(self) -> Tensor:
        """The right token at each measured position."""
        return self.examples.labels.to(self.device)

    @cached_property
    def foils(self) -> Tensor | None:
        """`gold`, with a task's foil in place of each answer.

        None unless each example has one answer and one foil, of one token.
        """
        if self.examples.foil is None or not self.examples.has_foil or self.examples.candidates is not None:
            return None
        return replace(self.examples, gold=self.examples.foil).labels.to(self.device)

    @cached_property
    def both(self) -> tuple[positions.Rows, Tensor, Tensor]:
        """The positions that are both changed and measured.

        Returns their `Rows`, their indices among the changed rows, and their indices among the measured rows.
        """
        changed, measured = self.examples.is_changed(), self.examples.is_measured()
        numbers = (
            positions.rows_among(changed & measured, among).to(self.device) for among in (changed, measured)
        )
        return positions.Rows(changed & measured, self.device), next(numbers), next(numbers)

    @property
    def is_train(self) -> bool:
        """Whether it is train, or train's counterfactuals."""
        return self.name.endswith("train")

    def concatenate(self, parts: Iterable[list[Tensor]]) -> list[Tensor]:
        """Builds several tables at once. Each part is a list with the next rows of each table.

        With a row for every token the tables may outgrow memory, so they go into temporary files. Train's tables
        stay in memory, since train has rows for only a sample of its tokens.
        """
        if self.is_train or self.examples.changed is None:
            return [torch.cat(rows) for rows in zip(*parts, strict=True)]
        with ExitStack() as stack:
            files: list[tables.FileTable] = []
            for part in parts:
                files = files or [stack.enter_context(tables.FileTable()) for _ in part]
                for file, rows in zip(files, part, strict=True):
                    file.append(rows)
            return [file.tensor() for file in files]


@dataclass(frozen=True)
class Chunk:
    """Consecutive examples that go through the model together."""

    split: Split
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def indices(self) -> slice:
        """The indices of its examples in the split."""
        return slice(self.start, self.stop)

    @property
    def changed_rows(self) -> slice:
        return self.split.changed.of(self.indices)

    @property
    def measured_rows(self) -> slice:
        return self.split.measured.of(self.indices)

    def batch(self) -> Batch:
        return self.split.examples.take(self.indices, self.split.device)

    def at_measured(self, changed: Tensor, unchanged: Tensor) -> Tensor:
        """From values (changed rows, m, d) to (measured rows, m, d). A row that is not changed gets its row of `unchanged`."""
        if self.split.examples.changed is self.split.examples.measured:
            return changed
        rows, among_changed, among_measured = self.split.both
        own_rows = rows.of(self.indices)
        values = changed[among_changed[own_rows] - self.changed_rows.start]
        everywhere = unchanged[:, None].expand(-1, changed.shape[1], -1)
        return everywhere.index_put((among_measured[own_rows] - self.measured_rows.start,), values)


class Chunker:
    """Sizes each pass by `limits`, which shrink if the device runs out of memory."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def chunks(self, split: Split, batch_size: int = BATCH_SIZE, first: int | None = None) -> list[Chunk]:
        """Chunks that cover the split, or only its `first` examples.

        Their size divides `batch_size`, so that a batch is whole chunks.
        """
        size = max(n for n in range(1, min(batch_size, self.limits.examples) + 1) if batch_size % n == 0)
        count = min(first or len(split), len(split))
        return [Chunk(split, start, min(start + size, count)) for start in range(0, count, size)]

    def portions(self, variants: Sequence[Item], chunk: Chunk) -> Iterator[Sequence[Item]]:
        """Groups of as many variants as can run through the model together on this chunk."""
        size = max(1, self.limits.rows // len(chunk))
        return (variants[start : start + size] for start in range(0, len(variants), size))
