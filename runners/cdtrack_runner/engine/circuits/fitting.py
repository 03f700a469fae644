"""Fitting circuits on train, as masks over concepts are fitted, and choosing the best on calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.circuits import faithfulness
from cdtrack_runner.engine.circuits.faithfulness import CleanAndEmpty
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.masks.fitting import FINAL_TEMPERATURE

# The loss is a share of clean-less-empty, so a component stays only if it is worth about this share.
PENALTIES = (0.02, 0.007)
_FURTHER_PENALTIES, _PENALTY_RATIO = 4, 3
# A circuit between two others is worth a fit if they differ by this many components, and by a quarter.
_WIDE_GAP = 4
FAITHFUL = 0.8, 1.2
# Gates start nearly open, at 0.92. From half open, a mechanism of several steps hardly works, so that its last step
# does harm and closes: on GPT-2's IOI, the fit then lost the name movers and kept under a third of the score.
_FIRST_LOGIT = 2.5
# Up to this share, the Huber loss is quadratic.
_QUADRATIC = 0.25
# Every token of a row is run, so a step takes fewer rows than one of a mask over concepts.
_BATCH_DIVISOR = 4


@dataclass(frozen=True, eq=False)
class Circuit:
    members: Tensor  # (C,): true for the components that are kept
    penalty: float | None
    calibration_faithfulness: float | None
    calibration_accuracy: float

    @property
    def size(self) -> int:
        return int(self.members.sum())

    @property
    def is_faithful(self) -> bool:
        return FAITHFUL[0] <= (self.calibration_faithfulness or 0) <= FAITHFUL[1]


def search(
    subject: CircuitSubject, rows: Tensor, calibration: CleanAndEmpty, settings: MaskSettings, seed: int
) -> list[Circuit]:
    """Circuits fitted to these train rows, with further penalties until a small one is faithful."""

    def fitted(penalties: Sequence[float]) -> list[Circuit]:
        gates = fit(subject, rows, penalties, float(calibration.clean_less_empty.mean()), settings, seed)
        return on_calibration(subject, calibration, gates > 0.5, penalties)

    circuits = fitted(PENALTIES)
    for _ in range(_FURTHER_PENALTIES):
        if (penalty := next_penalty(circuits)) is None:
            break
        circuits += fitted([penalty])
    return circuits


def next_penalty(circuits: Sequence[Circuit]) -> float | None:
    """The next penalty to try, or None.

    While no circuit is faithful, it is a smaller one. Then it lies between the best circuit's penalty and the next
    larger, if those two circuits differ much in size.
    """
    by_penalty = {circuit.penalty: circuit for circuit in circuits if circuit.penalty}
    chosen = best(circuits)
    if chosen is None or not chosen.penalty:
        return float(f"{min(by_penalty) / _PENALTY_RATIO:.1g}")
    larger = min((penalty for penalty in by_penalty if penalty > chosen.penalty), default=0)
    if larger < 2 * chosen.penalty or chosen.size - by_penalty[larger].size < max(_WIDE_GAP, chosen.size / 4):
        return None
    return float(f"{math.sqrt(larger * chosen.penalty):.2g}")


def best(circuits: Sequence[Circuit]) -> Circuit | None:
    """The smallest that is faithful on calibration."""
    return min(
        (circuit for circuit in circuits if circuit.is_faithful),
        key=lambda circuit: circuit.size,
        default=None,
    )


def on_calibration(
    subject: CircuitSubject, calibration: CleanAndEmpty, members: Tensor, penalties: Sequence[float | None]
) -> list[Circuit]:
    outcomes = faithfulness.outcomes(subject, subject.splits["calibration"], members)
    return [
        Circuit(own, penalty, calibration.faithfulness(outcome), outcome.accuracy)
        for own, penalty, outcome in zip(members, penalties, outcomes, strict=True)
    ]


@torch.enable_grad()
def fit(
    subject: CircuitSubject,
    rows: Tensor,
    penalties: Sequence[float],
    scale: float,
    settings: MaskSettings,
    seed: int,
) -> Tensor:
    """(penalties, C): gates that keep each row's clean score. `scale` is the task's clean-less-empty score."""
    train, clean = subject.splits["train"], subject.train_scores.to(subject.device)
    size = min(len(rows), max(1, settings.batch_size // _BATCH_DIVISOR))
    order = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    shape = len(penalties), len(subject.components)
    logits = torch.full(shape, _FIRST_LOGIT, device=subject.device, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=settings.learning_rate)

    for step in range(settings.steps):
        subject.progress("fitting circuits", step, settings.steps)
        temperature = FINAL_TEMPERATURE ** (step / max(1, settings.steps - 1))
        batch = order[(step * size + torch.arange(size)) % len(order)]
        optimizer.zero_grad()
        for indices, run, scorer in subject.passes(train.take(batch, torch.device("cpu"))):
            # One circuit's graph at a time. They share the pass over the counterfactuals.
            for circuit, penalty in enumerate(penalties):
                gates = torch.sigmoid(logits[circuit] / temperature)
                scores = scorer.score(run.gated(gates)[:, None])[:, 0]
                wanted = clean[batch[indices]].to(scores)
                losses = nn.functional.smooth_l1_loss(
                    scores / scale, wanted / scale, reduction="none", beta=_QUADRATIC
                )
                ((losses + penalty * gates.sum()).sum() / size).backward()
        optimizer.step()
    return torch.sigmoid(require_finite(logits.detach(), "a circuit's gradient") / FINAL_TEMPERATURE).cpu()
