"""What each component does to the score by itself. An effect is the fall in a row's score, (n, components)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cdtrack_runner.engine.circuits.passes import HookedPass
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.scoring import Scorer

_ATTRIBUTION_STEPS = 5


def total(
    subject: CircuitSubject,
    batch: Batch,
    components: Sequence[int],
    ablation: str | None = None,
    only_scored: bool = False,
) -> Tensor:
    """The fall in the score when one component is ablated, and all later ones react."""

    def measure(run: HookedPass, scorer: Scorer) -> Tensor:
        return _falls(scorer, run.clean[1], [run.alone(component) for component in components])

    return subject.table("measuring components", batch, measure, ablation, only_scored)


def direct(subject: CircuitSubject, batch: Batch, components: Sequence[int]) -> Tensor | None:
    """The fall in the score when one component is ablated, and all others keep their clean outputs.

    Only the last residual stream then sees the change. None in a post-norm model, which has no such stream.
    """

    def measure(run: HookedPass, scorer: Scorer) -> Tensor:
        return _falls(scorer, run.clean[1], [run.direct(component) for component in components])

    return subject.table("measuring direct effects", batch, measure) if subject.has_direct_effects else None


@torch.enable_grad()
def attributions(subject: CircuitSubject, batch: Batch) -> Tensor:
    """(C,): the mean score's gradient, integrated as all gates open together. They add up to about clean-less-empty."""
    sums, done = torch.zeros(len(subject.components), dtype=torch.float64), 0
    for rows, run, scorer in subject.passes(batch):
        subject.progress("attributing", done, len(batch))
        for step in range(_ATTRIBUTION_STEPS):
            gates = torch.full(
                sums.shape, (step + 0.5) / _ATTRIBUTION_STEPS, device=subject.device, requires_grad=True
            )
            sums += torch.autograd.grad(scorer.score(run.gated(gates)[:, None]).sum(), gates)[0].cpu()
        done += len(rows)
    return require_finite(sums / (_ATTRIBUTION_STEPS * len(batch)), "the attributions")


def _falls(scorer: Scorer, clean: Tensor, changed: Sequence[Tensor]) -> Tensor:
    scores = scorer.score(torch.stack([clean, *changed], 1))
    return scores[:, :1] - scores[:, 1:]
