"""A finished cell measured again, with the plain hook and the model's own head, in the model's own type."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.evaluation import concept_effects, fisher, measures, task_measures
from cdtrack_runner.engine.evaluation.effects import Effect
from cdtrack_runner.engine.evaluation.replacements import gated, masked, of_task
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.intervention.network import freeze
from cdtrack_runner.engine.model.families import Anatomy

_ROWS = 8


def _batches(anatomy: Anatomy, examples: Batch) -> list[tuple[slice, Batch]]:
    slices = (slice(start, start + _ROWS) for start in range(0, len(examples), _ROWS))
    return [(rows, examples.take(rows, anatomy.model.device)) for rows in slices]


@torch.no_grad()
def activations(model: Any, examples: Batch, layer: int) -> Tensor:
    anatomy = freeze(model)
    return torch.cat(
        [hook.HookRecording(anatomy, b).activations[layer] for _, b in _batches(anatomy, examples)]
    )


@torch.no_grad()
def on_calibration(
    model: Any, examples: Batch, decoder: Decoder, gates: Tensor, train_mean: Tensor
) -> dict[str, float | None]:
    anatomy, soft = freeze(model), gated(decoder, "calibration", gates).activations
    compared = [
        _compare(anatomy, batch, decoder.layer, [soft(rows), train_mean.expand(len(batch), -1)])[0]
        for rows, batch in _batches(anatomy, examples)
    ]
    untouched, *others = (Effect(*part) for part in torch.cat(compared, 1).unbind(2))
    found = {"calibration_kl_recovered": measures.recovered(others[0], others[1])}
    if examples.is_task:
        found["calibration_faithfulness"] = task_measures.faithfulness(
            others[0], others[1], untouched, examples
        )
    return found


@torch.no_grad()
def effects(
    model: Any, test: Batch, decoder: Decoder, true: Tensor, concepts: list[int]
) -> tuple[Tensor, Tensor]:
    """The effects of these concepts, and for a task the attributions of all."""
    anatomy, layer = freeze(model), decoder.layer
    moved = [concept_effects.alone(decoder, true, concept).activations for concept in concepts]
    compared, gradients = [], []
    for rows, batch in _batches(anatomy, test):
        compared.append(_compare(anatomy, batch, layer, [make(rows) for make in moved])[0])
        with torch.enable_grad():
            activation = true[rows].clone().requires_grad_()
            log_q = hook.logits(anatomy, batch, layer, activation).double().log_softmax(-1)
            gradients.append(torch.autograd.grad(_margin(log_q[:, None], batch).sum(), activation)[0])
    found = Effect(*torch.cat(compared, 1).mean(1))
    measured = found.margin[0] - found.margin[1:] if test.is_task else found.kl[1:]
    return measured, concept_effects.first_order(decoder, torch.cat(gradients)).mean(0)


def _margin(log_q: Tensor, batch: Batch) -> Tensor:
    rows = torch.arange(len(batch), device=log_q.device)
    return log_q[rows, :, batch.gold] - (log_q[rows, :, batch.foil] if batch.has_foil else 0)


def _compare(anatomy: Anatomy, batch: Batch, layer: int, variants: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The fields of `Effect` (4, n, 1 + m), the untouched model first; and its log p (n, V)."""
    logits = [hook.logits(anatomy, batch), *(hook.logits(anatomy, batch, layer, one) for one in variants)]
    log_all = torch.stack(logits, 1).double().log_softmax(-1)
    log_p, gold = log_all[:, :1], batch.gold[:, None].expand(-1, len(logits))
    kl = (log_p.exp() * (log_p - log_all)).sum(-1).clamp_min(0)
    cross_entropy = -log_all.gather(-1, gold[..., None])[..., 0]
    correct = (log_all.argmax(-1) == gold).double()
    return torch.stack([kl, cross_entropy, correct, _margin(log_all, batch)]), log_p[:, 0]


@torch.no_grad()
def remeasure(
    model: Any, test: Batch, decoder: Decoder, true: Tensor, gates: Tensor, train_mean: Tensor, seed: int
) -> tuple[dict[str, float | None], dict[str, Tensor]]:
    """The measures that come from the model's output on the test split, and the concept scores."""
    anatomy, layer = freeze(model), decoder.layer
    by_mask = masked(decoder, "test", gates, seed) | (
        of_task(decoder, true, gates, seed) if test.is_task else {}
    )
    replacements: Mapping[str, Callable[[slice], Tensor]] = {
        **{name: one.activations for name, one in by_mask.items()},
        "full": gated(decoder, "test", torch.ones_like(gates)).activations,
        "mean": lambda rows: train_mean.expand(len(test), -1)[rows],
        "zero": lambda rows: torch.zeros_like(train_mean).expand(len(test), -1)[rows],
    }
    compared, entropy, gradients, quadratics = [], [], [], []
    for rows, batch in _batches(anatomy, test):
        effect, log_p = _compare(anatomy, batch, layer, [make(rows) for make in replacements.values()])
        compared.append(effect)
        entropy.append(-(log_p.exp() * log_p).sum(1))
        with suppress(NotImplementedError):
            slopes = fisher.slope(
                partial(hook.logits, anatomy, batch, layer),
                true[rows],
                replacements["soft"](rows) - true[rows],
            )
            quadratics.append(fisher.quadratic(slopes[:, None].double(), log_p.exp()))
        with torch.enable_grad():
            full = replacements["full"](rows).requires_grad_()
            loss = torch.nn.functional.cross_entropy(
                hook.logits(anatomy, batch, layer, full).double(), batch.gold, reduction="sum"
            )
            gradients.append(torch.autograd.grad(loss, full)[0])

    untouched, *others = (Effect(*part) for part in torch.cat(compared, 1).unbind(2))
    found = dict(zip(replacements, others, strict=True))
    summary = measures.summary(found, untouched, torch.cat(entropy), test.document, gates, seed)
    summary["kl_quadratic"] = float(torch.cat(quadratics).mean()) if quadratics else None
    if test.is_task:
        margins = {name: one.margin for name, one in found.items()}
        summary |= task_measures.summary(margins, untouched, found["soft"], test, seed)
    return summary, measures.concept_scores(decoder, torch.cat(gradients))
