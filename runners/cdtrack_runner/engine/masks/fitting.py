"""Fitting masks: Adam on `loss(z) + λ Σ z`, with z = sigmoid(α / t) and a falling temperature t."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.decoder import Decoder, side_by_side
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.activations import Activations
from cdtrack_runner.engine.masks.batches import batch
from cdtrack_runner.engine.masks.losses import LayerLoss, Loss

FINAL_TEMPERATURE = 0.1


@dataclass(frozen=True)
class Problem:
    decoder: Decoder
    loss: Loss  # neighbours with the very same one go through it together, and so do all of one class of LayerLoss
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


def _place(loss: Loss) -> tuple[str, int]:
    return (str(type(loss)), loss.layer) if isinstance(loss, LayerLoss) else ("", 0)


@dataclass(frozen=True)
class _Pass:
    masks: slice
    decode: Callable[[slice, Tensor], Tensor]
    loss: Loss


def _passes(activations: Activations, problems: Sequence[Problem], examples: int) -> list[_Pass]:
    """For a chunk of so many examples."""
    kinds = [type(one.loss) if isinstance(one.loss, LayerLoss) else one.loss for one in problems]
    passes = []
    for _, alike in groupby(range(len(problems)), lambda i: kinds[i]):
        for portion in activations.portions(list(alike), range(examples)):
            masks = slice(portion[0], portion[-1] + 1)
            losses: list[Any] = [one.loss for one in problems[masks]]
            loss = losses[0].joined(losses) if isinstance(losses[0], LayerLoss) else losses[0]
            passes.append(
                _Pass(masks, side_by_side([one.decoder for one in problems[masks]], "calibration"), loss)
            )
    return passes


def _fit(activations: Activations, problems: Sequence[Problem], settings: MaskSettings) -> list[Mask]:
    like = problems[0].decoder.matrix
    logits = like.new_zeros(len(problems), len(like), requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=settings.learning_rate)
    penalties = like.new_tensor([problem.penalty for problem in problems])[:, None]
    losses, occupancies = like.new_zeros(2, len(problems), settings.steps)
    gateable = torch.stack([problem.decoder.gateable for problem in problems])
    chunks = activations.chunks("calibration", settings.batch_size)
    passes = cache(lambda examples: _passes(activations, problems, examples))

    for step in range(settings.steps):
        activations.progress("fitting masks", step, settings.steps)
        gates = gateable * torch.sigmoid(logits / FINAL_TEMPERATURE ** (step / max(1, settings.steps - 1)))
        gradient = penalties.expand_as(gates).clone()
        for chunk, weights in batch(activations, chunks, settings.batch_size, step):
            weights = weights.to(like)
            for one in passes(len(chunk)):
                tried = gates[one.masks].detach().requires_grad_()
                values = one.loss(chunk, one.decode(activations.changed_rows(chunk), tried))
                gradient[one.masks].add_(
                    torch.autograd.grad(values, tried, weights[:, None].expand_as(values))[0]
                )
                losses[one.masks, step].addmv_(values.detach().T, weights)
        occupancies[:, step] = gates.detach().mean(1)
        optimizer.zero_grad()
        gates.backward(gradient)
        optimizer.step()

    gates = gateable * torch.sigmoid(require_finite(logits.detach(), "a mask's gradient") / FINAL_TEMPERATURE)
    return [
        Mask(*parts)
        for parts in zip(gates, require_finite(losses, "a mask's loss"), occupancies, strict=True)
    ]
