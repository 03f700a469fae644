"""One record for each objective: all that the study file, the estimates, the report and the glossary know of it.

Its loss is in the module of the same name in `cdtrack_runner/engine/masks/objectives/`, since that needs torch.
"""

from collections.abc import Callable
from dataclasses import dataclass

TRANSFER = "transfer"

# The examples that the engine passes over to fit an alignment or a translator: 128 steps of 32.
_ADAPTER_EXAMPLES = 128 * 32


@dataclass(frozen=True)
class Workload:
    """What an objective's cost is computed from. Costs are floating-point operations."""

    later_blocks: float  # to run one example from the site to the last block's output
    all_blocks: float  # the same from the first block
    head: float  # to turn one example's last output into logits
    head_per_token: float
    changed_tokens: float  # of one example
    width: int
    k: int | None  # None for a sparse dictionary
    calibration: int  # examples
    all_positions: bool
    has_zero_ablation: (
        bool  # under a task's other ablations, transfer is fitted to the score and not to the KL
    )
    # How many cells share what is computed once for a dictionary, a site or a checkpoint.
    cells_per_dictionary: int
    cells_per_site: int
    cells_per_checkpoint: int


@dataclass(frozen=True)
class Objective:
    name: str
    keeps: str  # completes "The objective of keeping ..."
    colour: str  # in every chart; Okabe and Ito's stay apart under the common kinds of colour blindness
    # The report's opening answers with the study's objective that has the lowest rank.
    rank: int
    step_cost: Callable[[Workload], float]  # of one example in one step, forward and back
    setup_cost: Callable[[Workload], float] = lambda _: 0  # one cell's share of what precedes the steps
    is_default: bool = False  # for plain text. A new default would add cells to existing studies
    is_task_default: bool = False
    needs_task: bool = False
    measured_on: str = "the predictions of their own checkpoint"  # "their" is the concepts'


def _through_the_model(work: Workload) -> float:
    return 2 * (work.later_blocks + work.head)


def _to_the_score(work: Workload) -> float:
    """A task's score reads a few logits, so the head costs nothing."""
    return 2 * work.later_blocks


def _transfer_step_cost(work: Workload) -> float:
    return _through_the_model(work) if work.has_zero_ablation else _to_the_score(work)


def _fisher_labels(work: Workload) -> int:
    return 4 if work.all_positions else 16


def _fisher_setup_cost(work: Workload) -> float:
    """The labels' gradients, and the check of the mask. Whether the mask will be refined is not known beforehand."""
    gradients = work.calibration * ((_fisher_labels(work) + 1) * work.all_blocks + 3 * work.head)
    return gradients / work.cells_per_checkpoint + min(work.calibration, 128) * _through_the_model(work)


_RECORDS = (
    Objective(
        "reconstruction",
        keeps="the activation itself",
        colour="#E69F00",
        rank=6,
        step_cost=lambda _: 0,
        is_default=True,
    ),
    Objective(
        "fixed_head",
        keeps="what the model's output layer can read straight from the activation",
        colour="#009E73",
        rank=5,
        # The head is narrowed to the directions that a small dictionary reaches.
        step_cost=lambda work: 2 * work.head * (1 if work.k is None else min(1, 2 * work.k / work.width)),
        setup_cost=lambda work: _ADAPTER_EXAMPLES * 3 * work.head_per_token / work.cells_per_site,
        is_default=True,
    ),
    Objective(
        "downstream",
        keeps="the model's prediction",
        colour="#0072B2",
        rank=2,
        step_cost=_through_the_model,
        is_default=True,
    ),
    Objective(
        TRANSFER,
        keeps="the last checkpoint's prediction, with an earlier checkpoint's concepts mapped onto its own",
        colour="#CC79A7",
        rank=1,
        step_cost=_transfer_step_cost,
        setup_cost=lambda work: _ADAPTER_EXAMPLES * _transfer_step_cost(work) / work.cells_per_dictionary,
        is_default=True,
        is_task_default=True,
        measured_on="the predictions of the last checkpoint, once they are mapped onto its own concepts",
    ),
    Objective(
        "task",
        keeps="a task's logit difference",
        colour="#D55E00",
        rank=3,
        step_cost=_to_the_score,
        is_task_default=True,
        needs_task=True,
    ),
    Objective(
        "fisher",
        keeps="the model's prediction by way of a quick quadratic approximation, refined on the real KL where that fails",
        colour="#56B4E9",
        rank=4,
        step_cost=lambda work: 4 * _fisher_labels(work) * work.changed_tokens * work.width,
        setup_cost=_fisher_setup_cost,
    ),
)

BY_NAME = {objective.name: objective for objective in _RECORDS}
