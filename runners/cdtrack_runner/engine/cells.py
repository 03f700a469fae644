"""What the engine is asked, and what it answers."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import Dictionary


@dataclass(frozen=True)
class MaskSettings:
    steps: int
    batch_size: int
    learning_rate: float
    precision: str = "float32"  # of the matrix products while fitting; measures are always float32
    keep_error: bool = False


@dataclass(frozen=True, eq=False)
class CellRequest:
    """Cells that are given the very same dictionaries share the work that depends only on those."""

    layer: int
    objective: str
    penalty: float
    source: Dictionary
    target: Dictionary  # in the checkpoint that is run: the source itself, except for transfer


@dataclass(frozen=True, eq=False)
class Decoder:
    """Gates to activations: â(z) = (z ⊙ c) @ matrix + offset, and with the error kept, a - â(1) as well."""

    layer: int
    codes: dict[str, Tensor]  # by split: (rows, K)
    matrix: Tensor  # (K, d)
    offset: Tensor  # (d,)
    artifacts: dict[str, Tensor] = field(default_factory=dict)
    true: dict[str, Tensor] | None = None  # by split: the activations a, if the error is kept
    # For transfer, the error is the target dictionary's: its own would give back all that the source fails to predict.
    target: "Decoder | None" = None

    @staticmethod
    def of(layer: int, dictionary: Dictionary) -> "Decoder":
        return Decoder(layer, dict(dictionary.codes), dictionary.atoms, dictionary.offset)

    def decode(self, codes: Tensor) -> Tensor:
        return torch.nn.functional.linear(codes, self.matrix.T, self.offset)

    def codes_at(self, split: str, rows: slice) -> Tensor:
        return self.codes[split][rows].to(self.matrix.device)

    def gated(self, split: str, rows: slice, gates: Tensor, added: Tensor | float = 0) -> Tensor:
        """(rows, d) for gates (K,), and (rows, m, d) for gates (m, K). `added` goes on the gated codes."""

        def for_each_mask(values: Tensor) -> Tensor:
            return values[:, None] if gates.ndim == 2 else values

        codes = for_each_mask(self.codes_at(split, rows))
        if self.true is None:
            return self.decode(gates * codes + added if torch.is_tensor(added) else gates * codes)
        true = for_each_mask(self.true[split][rows].to(codes.device))
        if self.target is None:
            return true + ((gates - 1) * codes + added) @ self.matrix
        error = true - for_each_mask(self.target.decode(self.target.codes_at(split, rows)))
        return self.decode(gates * codes + added) + error

    def slopes(self, split: str, rows: slice, by_activation: Tensor, about: Tensor | float = 0) -> Tensor:
        """(rows, K): each concept's term of â, with its code taken from `about`, along a gradient (rows, d)."""
        return (self.codes_at(split, rows).double() - about) * (
            by_activation.double() @ self.matrix.double().T
        )


@dataclass(frozen=True)
class Outcome:
    cell: CellRequest
    measures: dict[str, float | None]
    scores: dict[str, Tensor]  # gate, energy, tau and omega, each (K,)
    artifacts: dict[str, Tensor]
