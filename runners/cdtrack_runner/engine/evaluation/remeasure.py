"""A finished cell measured again, with the plain hook and the model's own head, in the model's own type."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.evaluation import concept_effects, fisher, measures, task_measures
from cdtrack_runner.engine.evaluation.effects import Effect, Replacement, moments
from cdtrack_runner.engine.evaluation.replacements import baseline, constant, gated, masked, of_task
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.positions import Rows
from cdtrack_runner.engine.tables import pieces

_EXAMPLES = 8


def _batches(anatomy: Anatomy, examples: Batch) -> Iterator[tuple[slice, Batch]]:
    """Each with its changed rows. An example that is measured throughout comes alone, for its logits' sake."""
    changed = Rows(examples.changed, anatomy.model.device)
    for some in pieces(len(examples), _EXAMPLES if examples.measured is None else 1):
        yield changed.of(some), examples.take(some, anatomy.model.device)


def _means(batch: Batch, values: Tensor) -> Tensor:
    """From the measured positions to the examples."""
    return Rows(batch.measured, values.device).means(slice(0, len(batch)), values)


def _moments(batch: Batch, decoder: Decoder, rows: slice, gradient: Tensor, centred: bool = False) -> Tensor:
    members = Rows(batch.changed, gradient.device).members(slice(0, len(batch)), gradient)
    return moments(decoder.slopes("test", rows, gradient, members, centred))


@torch.no_grad()
def activations(anatomy: Anatomy, examples: Batch, layer: int) -> Tensor:
    return torch.cat([hook.read(anatomy, batch)[0][layer] for _, batch in _batches(anatomy, examples)])


@torch.no_grad()
def on_calibration(
    anatomy: Anatomy, examples: Batch, decoder: Decoder, gates: Tensor, train_mean: Tensor
) -> dict[str, float | None]:
    replacements = [gated(decoder, "calibration", gates), baseline(decoder, "calibration", train_mean)]
    measured = Rows(examples.measured, anatomy.model.device)
    untouched, soft, base = (one.by_position(measured) for one in _effects(anatomy, examples, replacements))
    found = {"calibration_kl_recovered": measures.recovered(soft, base, decoder.true is not None)}
    if examples.is_task:
        found["calibration_faithfulness"] = task_measures.faithfulness(soft, base, untouched, examples)
    return found


@torch.no_grad()
def effects(
    anatomy: Anatomy, test: Batch, decoder: Decoder, true: Tensor, concepts: list[int]
) -> tuple[list[float], Tensor]:
    """The effects of these concepts, and for a task the attributions of all."""
    moved = [concept_effects.alone(decoder, true, concept) for concept in concepts]
    measured = Rows(test.measured, anatomy.model.device)
    untouched, *others = (one.by_position(measured) for one in _effects(anatomy, test, moved))
    found = [float((untouched.margin - one.margin if test.is_task else one.kl).mean()) for one in others]
    sums = sum(
        _moments(
            batch, decoder, rows, _gradient(anatomy, batch, decoder.layer, true[rows], _margin), centred=True
        )[0]
        for rows, batch in _batches(anatomy, test)
    )
    return found, torch.as_tensor(sums) / len(test)


def _cross_entropy(log_q: Tensor, batch: Batch) -> Tensor:
    return -log_q.gather(1, batch.labels[:, None])[:, 0]


def _margin(log_q: Tensor, batch: Batch) -> Tensor:
    of_foil = log_q.gather(1, batch.foil[:, None])[:, 0] if batch.foil is not None and batch.has_foil else 0
    return -_cross_entropy(log_q, batch) - of_foil


def _log_q(anatomy: Anatomy, batch: Batch, layer: int = 0, activation: Tensor | None = None) -> Tensor:
    return hook.logits(anatomy, batch, layer, activation).double().log_softmax(-1)


@torch.enable_grad()
def _gradient(
    anatomy: Anatomy, batch: Batch, layer: int, at: Tensor, of: Callable[[Tensor, Batch], Tensor]
) -> Tensor:
    at = at.clone().requires_grad_()
    return torch.autograd.grad(_means(batch, of(_log_q(anatomy, batch, layer, at), batch)).sum(), at)[0]


def _effects(anatomy: Anatomy, examples: Batch, replacements: Sequence[Replacement]) -> list[Effect]:
    """The untouched model's first."""

    def compare(batch: Batch, log_p: Tensor, log_q: Tensor) -> Tensor:
        kl = (log_p.exp() * (log_p - log_q)).sum(-1).clamp_min(0)
        correct = (log_q.argmax(-1) == batch.labels).double()
        return _means(
            batch, torch.stack([kl, _cross_entropy(log_q, batch), correct, _margin(log_q, batch)], 1)
        )

    parts = []
    for rows, batch in _batches(anatomy, examples):
        log_p = _log_q(anatomy, batch)
        others = (_log_q(anatomy, batch, one.layer, one.activations(rows)) for one in replacements)
        parts.append(
            torch.stack([compare(batch, log_p, log_p), *(compare(batch, log_p, one) for one in others)])
        )
    return [Effect(*fields.T) for fields in torch.cat(parts, 1)]


@torch.no_grad()
def remeasure(
    anatomy: Anatomy,
    test: Batch,
    decoder: Decoder,
    true: Tensor,
    gates: Tensor,
    train_mean: Tensor,
    seed: int,
) -> tuple[dict[str, float | None], dict[str, Tensor]]:
    """The measures that come from the model's output on the test split, and the concept scores."""
    layer, measured = decoder.layer, Rows(test.measured, anatomy.model.device)
    replacements = {
        **masked(decoder, "test", gates, seed),
        **(of_task(decoder, true, gates, seed) if test.is_task else {}),
        **({} if decoder.true is None else {"closed": baseline(decoder, "test", train_mean)}),
        "full": gated(decoder, "test", torch.ones_like(gates)),
        "mean": constant(layer, train_mean),
        "zero": constant(layer, torch.zeros_like(train_mean)),
    }
    entropy, quadratics, gradients = [], [], true.new_zeros(2, len(gates), dtype=torch.float64)
    for rows, batch in _batches(anatomy, test):
        log_p = _log_q(anatomy, batch)
        entropy.append(_means(batch, -(log_p.exp() * log_p).sum(1)))
        with suppress(NotImplementedError):
            along = replacements["soft"].activations(rows) - true[rows]
            slopes = fisher.slope(partial(hook.logits, anatomy, batch, layer), true[rows], along)
            quadratics.append(fisher.quadratic(slopes[:, None].double(), log_p.exp()))
        slopes = _gradient(anatomy, batch, layer, replacements["full"].activations(rows), _cross_entropy)
        gradients += _moments(batch, decoder, rows, slopes)

    untouched, *others = _effects(anatomy, test, list(replacements.values()))
    found = dict(zip(replacements, others, strict=True))
    summary = measures.summary(found, untouched, torch.cat(entropy), test.document, gates, seed, measured)
    summary["kl_quadratic"] = float(torch.cat(quadratics).mean()) if quadratics else None
    summary |= measures.sparsity(decoder, gates)
    if test.is_task:
        margins = {name: one.margin for name, one in found.items()}
        summary |= task_measures.summary(margins, untouched, found["soft"], test, seed)
    return summary, measures.concept_scores(decoder, gradients / measured.present(len(test)))
