"""Fitting masks: Adam on `loss(z) + λ Σ z`, with gates z = sigmoid(α / t) and a falling temperature t."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.decoder import Decoder, side_by_side
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.masks.batches import batch
from cdtrack_runner.engine.masks.losses import Loss, SiteLoss
from cdtrack_runner.engine.subject import Subject

FINAL_TEMPERATURE = 0.1


@dataclass(frozen=True)
class MaskProblem:
    """What one mask is fitted to."""

    decoder: Decoder
    loss: Loss
    penalty: float | Tensor  # λ, or (K,): a price for each gate


@dataclass(frozen=True)
class FittedMask:
    gates: Tensor  # (K,)
    loss_curve: Tensor  # (steps,): each batch's loss before its step, without the penalty
    occupancy_curve: Tensor  # (steps,)
    # For `fisher`, which approximates the KL: the corrections or steps that then used the real KL. 0 if none.
    refining_steps: int | None = None


def fit(subject: Subject, problems: Sequence[MaskProblem], settings: MaskSettings) -> list[FittedMask]:
    """Fits all the masks at once, so that one recording of a batch serves every site and mask.

    The losses are summed and Adam acts on each number alone, so no mask affects another.
    """
    losses = _Losses(subject, problems)
    like = problems[0].decoder.matrix
    logits = like.new_zeros(len(problems), len(like), requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=settings.learning_rate)
    penalties = torch.stack([like.new_zeros(len(like)) + problem.penalty for problem in losses.problems])
    gateable = torch.stack([problem.decoder.gateable for problem in losses.problems])
    loss_curves, occupancy_curves = like.new_zeros(2, len(problems), settings.steps)
    chunks = subject.chunker.chunks(subject.splits["calibration"], settings.batch_size)

    for step in range(settings.steps):
        subject.progress("fitting masks", step, settings.steps)
        temperature = FINAL_TEMPERATURE ** (step / max(1, settings.steps - 1))
        gates = gateable * torch.sigmoid(logits / temperature)
        gradient = penalties.clone()
        losses.add(batch(chunks, settings.batch_size, step), gates, loss_curves[:, step], gradient)
        occupancy_curves[:, step] = gates.detach().mean(1)
        optimizer.zero_grad()
        gates.backward(gradient)
        optimizer.step()

    gates = gateable * torch.sigmoid(require_finite(logits.detach(), "a mask's gradient") / FINAL_TEMPERATURE)
    require_finite(loss_curves, "a mask's loss")
    return [FittedMask(gates[row], loss_curves[row], occupancy_curves[row]) for row in losses.rows]


def evaluate(
    subject: Subject, problems: Sequence[MaskProblem], gates: Tensor, examples: int
) -> tuple[Tensor, Tensor]:
    """Each problem's mean loss at its row of `gates` (m, K), and that loss's gradient with respect to the row.

    The mean is over the first `examples` calibration examples, and leaves out the penalty.
    """
    losses = _Losses(subject, problems)
    order, rows = torch.tensor([losses.order, losses.rows]).to(gates.device)
    means, gradient = gates.new_zeros(len(gates)), torch.zeros_like(gates)
    for chunk in subject.chunker.chunks(subject.splits["calibration"], first=examples):
        subject.progress("checking masks", chunk.start, examples)
        losses.add([(chunk, gates.new_full((len(chunk),), 1 / examples))], gates[order], means, gradient)
    return means[rows], gradient[rows]


@dataclass(frozen=True)
class _SharedPass:
    """Consecutive masks that are decoded together, and go through one loss together."""

    masks: slice
    decode: Callable[[slice, Tensor], Tensor]
    loss: Loss


class _Losses:
    """Several problems' losses, sorted so that those which can share a pass are neighbours."""

    def __init__(self, subject: Subject, problems: Sequence[MaskProblem]) -> None:
        def sort_key(index: int) -> tuple[Any, ...]:
            loss = problems[index].loss
            return (str(type(loss)), loss.site) if isinstance(loss, SiteLoss) else ()

        # For each sorted row, the index of its problem as it was given. `rows` is the inverse.
        self.order = sorted(range(len(problems)), key=sort_key)
        self.rows = sorted(range(len(problems)), key=self.order.__getitem__)
        self.problems = [problems[index] for index in self.order]
        self._chunker = subject.chunker
        self._passes: dict[int, list[_SharedPass]] = {}  # by the size of the chunk

    def add(
        self, weighted_chunks: Iterable[tuple[Chunk, Tensor]], gates: Tensor, losses: Tensor, gradient: Tensor
    ) -> None:
        """Adds the examples' weighted losses at `gates` (m, K) to `losses` (m,), and their gradient to `gradient`."""
        for chunk, weights in weighted_chunks:
            weights = weights.to(gates)
            if len(chunk) not in self._passes:
                self._passes[len(chunk)] = self._plan_passes(chunk)
            for shared in self._passes[len(chunk)]:
                tried = gates[shared.masks].detach().requires_grad_()
                by_example = shared.loss(shared.decode(chunk.changed_rows, tried), chunk)
                (by_gate,) = torch.autograd.grad(by_example, tried, weights[:, None].expand_as(by_example))
                gradient[shared.masks].add_(by_gate)
                losses[shared.masks].addmv_(by_example.detach().T, weights)

    def _plan_passes(self, chunk: Chunk) -> list[_SharedPass]:
        """Problems share a pass if their losses are the same function, or of the same class of `SiteLoss`."""

        def group(row: int) -> object:
            loss = self.problems[row].loss
            return type(loss) if isinstance(loss, SiteLoss) else loss

        passes = []
        for _, rows in groupby(range(len(self.problems)), group):
            for portion in self._chunker.portions(list(rows), chunk):
                masks = slice(portion[0], portion[-1] + 1)
                losses: list[Any] = [problem.loss for problem in self.problems[masks]]
                loss = losses[0].joined(losses) if isinstance(losses[0], SiteLoss) else losses[0]
                decode = side_by_side([problem.decoder for problem in self.problems[masks]], "calibration")
                passes.append(_SharedPass(masks, decode, loss))
        return passes
