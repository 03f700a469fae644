"""The engine's input and output for a cell of concepts: `CellRequest` and `MaskSettings` in, `Outcome` out."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.site import Site


@dataclass(frozen=True)
class MaskSettings:
    steps: int
    batch_size: int
    learning_rate: float
    precision: str = "float32"  # of the matrix products while fitting; measures are always float32
    # Whether the dictionary's reconstruction error is added back, so that an open mask gives the clean activation.
    keep_error: bool = False


@dataclass(frozen=True, eq=False)
class CellRequest:
    """One mask to fit and measure. Cells that are given the same dictionary object share the work that depends on it.

    `source` and `target` are the same dictionary, except for the objective `transfer`. That one gates the concepts
    of an earlier checkpoint, the source, and measures them in a later one, the target.
    """

    site: Site
    objective: str
    penalty: float  # λ: what each open gate adds to the loss
    source: AnyDictionary  # the dictionary whose concepts are gated
    target: AnyDictionary  # the dictionary of the checkpoint that is run


@dataclass(frozen=True)
class Outcome:
    cell: CellRequest
    measures: dict[str, float | None]
    scores: dict[str, Tensor]  # gate, energy, tau and omega, each (K,): see `measures.concept_scores`
    artifacts: dict[str, Tensor]  # the tensors for the cell's file
    # For a task only: bootstrap resamples of some means. See `task_measures.resamples`.
    resamples: dict[str, list[float] | None] = field(default_factory=dict)

    def not_finite(self) -> str | None:
        """The name of the first result that is NaN or infinite, if any is."""
        tensors = self.scores | {name: self.artifacts[name] for name in ("loss_curve", "occupancy_curve")}
        names = [name for name, value in self.measures.items() if not math.isfinite(value or 0)]
        names += [name for name, values in tensors.items() if not values.isfinite().all()]
        return names[0] if names else None
