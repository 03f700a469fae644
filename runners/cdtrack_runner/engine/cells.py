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
    """Gates to activations: â(z) = (z ⊙ c) @ matrix + offset."""

    layer: int
    codes: dict[str, Tensor]  # by split: (n, K)
    matrix: Tensor  # (K, d)
    offset: Tensor  # (d,)
    artifacts: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(layer: int, dictionary: Dictionary) -> "Decoder":
        return Decoder(layer, dict(dictionary.codes), dictionary.atoms, dictionary.offset)

    def decode(self, codes: Tensor) -> Tensor:
        return torch.nn.functional.linear(codes, self.matrix.T, self.offset)


@dataclass(frozen=True)
class Outcome:
    cell: CellRequest
    measures: dict[str, float | None]
    scores: dict[str, Tensor]  # gate, energy, tau and omega, each (K,)
    artifacts: dict[str, Tensor]
