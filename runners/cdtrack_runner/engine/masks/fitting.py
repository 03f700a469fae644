"""Fitting masks: Adam on `loss(z) + λ Σ z`, with z = sigmoid(α / t) and a falling temperature t."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.masks.batches import batch

FINAL_TEMPERATURE = 0.1

# From a chunk of the calibration split and variants of its activations (changed positions, m, d) to its examples' losses (n, m).
Loss = Callable[[Chunk, Tensor], Tensor]


@dataclass(frozen=True)
class ThroughNetwork:
    """A loss of the last block's output. All such losses share one pass, whatever their layers."""

    activations: Activations
    layer: int
    of_final: Callable[[Activations, Chunk, Tensor], Tensor]

    def __call__(self, chunk: Chunk, variants: Tensor) -> Tensor:
        return self.of_final(self.activations, chunk, self.activations.resume(chunk, self.layer, variants))


@dataclass(frozen=True)
class Problem:
    decoder: Decoder
    loss: Loss  # neighbours with equal losses go through it together
    penalty: float


@dataclass(frozen=True)
class Mask:
    gates: Tensor  # (K,)
    loss_curve: Tensor  # (steps,): each batch's loss before its step, without the penalty
    occupancy_curve: Tensor  # (steps,)


def fit(activations: Activations, problems: Sequence[Problem], settings: MaskSettings) -> list[Mask]:
    """Batches are the outer loop, so that one recording serves every layer and mask.

    The losses are summed and Adam acts on each number alone, so no mask affects another.
    """
    order = sorted(range(len(problems)), key=lambda i: _place(problems[i].loss))
    fitted = dict(zip(order, _fit(activations, [problems[i] for i in order], settings), strict=True))
    return [fitted[i] for i in range(len(problems))]


def _place(loss: Loss) -> int:
    return loss.layer if isinstance(loss, ThroughNetwork) else -1


def _fit(activations: Activations, problems: Sequence[Problem], settings: MaskSettings) -> list[Mask]:
    like = problems[0].decoder.matrix
    logits = like.new_zeros(len(problems), len(like), requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=settings.learning_rate)
    penalties = like.new_tensor([problem.penalty for problem in problems])[:, None]
    losses, occupancies = like.new_zeros(2, len(problems), settings.steps)
    gateable = torch.stack([problem.decoder.gateable for problem in problems])
    chunks = activations.chunks("calibration", settings.batch_size)
    alike = [None if isinstance(problem.loss, ThroughNetwork) else problem.loss for problem in problems]
    together = [list(rows) for _, rows in groupby(range(len(problems)), lambda i: alike[i])]

    for step in range(settings.steps):
        activations.progress("fitting masks", step, settings.steps)
        gates = gateable * torch.sigmoid(logits / FINAL_TEMPERATURE ** (step / max(1, settings.steps - 1)))
        gradient = penalties.expand_as(gates).clone()
        for chunk, weights in batch(activations, chunks, settings.batch_size, step):
            for members in together:
                for portion in activations.portions(members, chunk):
                    rows = slice(portion[0], portion[-1] + 1)
                    tried = gates[rows].detach().requires_grad_()
                    variants = _variants(problems[rows], activations.changed_rows(chunk), tried)
                    values = weights.to(like) @ _losses(problems[rows], chunk, variants)
                    gradient[rows] += torch.autograd.grad(values.sum(), tried)[0]
                    losses[rows, step] += values.detach()
        occupancies[:, step] = gates.detach().mean(1)
        optimizer.zero_grad()
        gates.backward(gradient)
        optimizer.step()

    gates = gateable * torch.sigmoid(require_finite(logits.detach(), "a mask's gradient") / FINAL_TEMPERATURE)
    return [
        Mask(*parts)
        for parts in zip(gates, require_finite(losses, "a mask's loss"), occupancies, strict=True)
    ]


def _losses(problems: Sequence[Problem], chunk: Chunk, variants: Tensor) -> Tensor:
    """(n, m). A few masks at each layer are too few rows to pay for reading the unembedding, so the layers go together."""
    through = [problem.loss for problem in problems if isinstance(problem.loss, ThroughNetwork)]
    if len(set(through)) <= 1:
        return problems[0].loss(chunk, variants)
    activations, layers = through[0].activations, Counter(loss.layer for loss in through)
    by_layer = dict(zip(layers, variants.split(list(layers.values()), 1), strict=True))
    finals, losses = activations.resume_together(chunk, by_layer).unbind(1), dict[int, Tensor]()
    for of_final in dict.fromkeys(loss.of_final for loss in through):
        columns = [column for column, loss in enumerate(through) if loss.of_final is of_final]
        values = of_final(activations, chunk, torch.stack([finals[column] for column in columns], 1))
        losses.update(zip(columns, values.unbind(1), strict=True))
    return torch.stack([losses[column] for column in range(len(through))], 1)


def _variants(problems: Sequence[Problem], rows: slice, gates: Tensor) -> Tensor:
    """(rows, m, d). Neighbours with the same decoder, such as a cell's penalties, share one product."""
    runs = [(decoder, len(list(same))) for decoder, same in groupby(problem.decoder for problem in problems)]
    return torch.cat(
        [
            decoder.gated("calibration", rows, z)
            for (decoder, _), z in zip(runs, gates.split([count for _, count in runs]), strict=True)
        ],
        1,
    )
