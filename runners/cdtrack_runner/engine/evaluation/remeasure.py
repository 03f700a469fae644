"""A finished cell measured again, with the plain hook and the model's own head, in the model's own type."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.evaluation import fisher, measures
from cdtrack_runner.engine.evaluation.effects import Effect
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
def calibration_recovered(
    model: Any, examples: Batch, decoder: Decoder, gates: Tensor, train_mean: Tensor
) -> float | None:
    anatomy, soft = freeze(model), measures.gated(decoder, "calibration", gates).activations
    compared = [
        _compare(anatomy, batch, decoder.layer, [soft(rows), train_mean.expand(len(batch), -1)])[0]
        for rows, batch in _batches(anatomy, examples)
    ]
    return measures.recovered(*(Effect(*part) for part in torch.cat(compared, 1).unbind(2)[1:]))


def _compare(anatomy: Anatomy, batch: Batch, layer: int, variants: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The fields of `Effect` (3, n, 1 + m), the untouched model first; and its log p (n, V)."""
    logits = [hook.logits(anatomy, batch), *(hook.logits(anatomy, batch, layer, one) for one in variants)]
    log_all = torch.stack(logits, 1).double().log_softmax(-1)
    log_p, gold = log_all[:, :1], batch.gold[:, None].expand(-1, len(logits))
    kl = (log_p.exp() * (log_p - log_all)).sum(-1).clamp_min(0)
    cross_entropy = -log_all.gather(-1, gold[..., None])[..., 0]
    return torch.stack([kl, cross_entropy, (log_all.argmax(-1) == gold).double()]), log_p[:, 0]


@torch.no_grad()
def remeasure(
    model: Any, test: Batch, decoder: Decoder, gates: Tensor, train_mean: Tensor, seed: int
) -> tuple[dict[str, float | None], dict[str, Tensor]]:
    """The measures that come from the model's output on the test split, and the concept scores."""
    anatomy, layer = freeze(model), decoder.layer
    replacements: Mapping[str, Callable[[slice], Tensor]] = {
        **{name: r.activations for name, r in measures.masked(decoder, "test", gates, seed).items()},
        "full": measures.gated(decoder, "test", torch.ones_like(gates)).activations,
        "mean": lambda rows: train_mean.expand(len(test), -1)[rows],
        "zero": lambda rows: torch.zeros_like(train_mean).expand(len(test), -1)[rows],
    }
    compared, entropy, gradients, quadratics = [], [], [], []
    for rows, batch in _batches(anatomy, test):
        effect, log_p = _compare(anatomy, batch, layer, [make(rows) for make in replacements.values()])
        compared.append(effect)
        entropy.append(-(log_p.exp() * log_p).sum(1))
        true = hook.HookRecording(anatomy, batch).activations[layer]
        with suppress(NotImplementedError):
            slopes = fisher.slope(
                partial(hook.logits, anatomy, batch, layer), true, replacements["soft"](rows) - true
            )
            quadratics.append(fisher.quadratic(slopes[:, None].double(), log_p.exp()))
        with torch.enable_grad():
            full = replacements["full"](rows).requires_grad_()
            loss = torch.nn.functional.cross_entropy(
                hook.logits(anatomy, batch, layer, full).double(), batch.gold, reduction="sum"
            )
            gradients.append(torch.autograd.grad(loss, full)[0])

    untouched, *others = (Effect(*part) for part in torch.cat(compared, 1).unbind(2))
    effects = dict(zip(replacements, others, strict=True))
    summary = measures.summary(effects, untouched, torch.cat(entropy), test.document, gates, seed)
    summary["kl_quadratic"] = float(torch.cat(quadratics).mean()) if quadratics else None
    return summary, measures.concept_scores(decoder, torch.cat(gradients))
