"""Measuring a finished cell again for `cdtrack verify`, with the plain hook and the model's own head and dtype.

This checks replay, the fast head and float32. So it uses the same decoder and summary formulas as a worker, but
none of the worker's code for running the model or for comparing predictions.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from cdtrack_runner.engine.ablations import Ablation, ZeroAblation
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.evaluation import concept_effects, measures, quadratic, replacements, task_measures
from cdtrack_runner.engine.evaluation.effects import Effect, moments
from cdtrack_runner.engine.evaluation.replacements import Replacement
from cdtrack_runner.engine.examples import NO_TOKEN, Batch
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.positions import Rows
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.tables import pieces

_BATCH_SIZE = 8
# A model with fewer parameters than this spends its time on calls, and little memory: its batches are larger.
_TINY_MODEL, _TINY_MODEL_FACTOR = 500_000, 3


@torch.no_grad()
def activations(anatomy: Anatomy, examples: Batch, site: Site) -> Tensor:
    return torch.cat([hook.read(anatomy, batch)[0][site] for _, batch in _batches(anatomy, examples)])


@torch.no_grad()
def on_test(
    anatomy: Anatomy,
    test: Batch,
    decoder: Decoder,
    clean: Tensor,
    gates: Tensor,
    ablation: Ablation,
    seed: int,
) -> tuple[measures.Measures, dict[str, Tensor]]:
    """The measures that come from the model's output, and the concept scores. `clean` has the site's activations."""
    site, measured = decoder.site, Rows(test.measured, anatomy.model.device)
    tried = {
        **replacements.of_mask(decoder, gates, ablation, seed),
        **(replacements.of_task(decoder, clean, gates, ablation, seed) if test.is_task else {}),
        **({"closed": replacements.baseline(decoder, "test", ablation)} if decoder.keeps_error else {}),
        "full": replacements.gated(decoder, "test", torch.ones_like(gates)),
        "mean": replacements.ablated(site, "test", ablation),
        "zero": replacements.ablated(site, "test", ZeroAblation(clean[0])),
    }
    entropies, estimates, gradients = [], [], clean.new_zeros(2, len(gates), dtype=torch.float64)
    for rows, batch in _batches(anatomy, test):
        log_p = _log_probabilities(anatomy, batch)
        entropies.append(_by_example(batch, -(log_p.exp() * log_p).sum(1)))
        # Some models have an operation without a forward-mode derivative.
        with suppress(NotImplementedError):
            slopes = _logit_slopes(anatomy, batch, site, clean[rows], tried["soft"].activations(rows))
            estimates.append(quadratic.kl(slopes[:, None].double(), log_p.exp()))
        by_activation = _gradient(anatomy, batch, site, tried["full"].activations(rows), _mean_cross_entropy)
        gradients += _gate_moments(batch, decoder, rows, by_activation)

    clean_effect, *others = _effects(anatomy, test, list(tried.values()))
    effects = dict(zip(tried, others, strict=True))
    summary = measures.summary(
        effects, clean_effect, torch.cat(entropies), test.document, gates, seed, measured
    )
    summary["kl_quadratic"] = float(torch.cat(estimates).mean()) if estimates else None
    summary |= measures.sparsity(decoder, gates)
    if test.is_task:
        scores = {name: effect.score for name, effect in effects.items()}
        summary |= task_measures.summary(scores, clean_effect, effects["soft"], test, seed)
    return summary, measures.concept_scores(decoder, gradients / measured.present(len(test)))


@torch.no_grad()
def on_calibration(
    anatomy: Anatomy, examples: Batch, decoder: Decoder, gates: Tensor, ablation: Ablation
) -> measures.Measures:
    tried = [
        replacements.gated(decoder, "calibration", gates),
        replacements.gated(decoder, "calibration", torch.ones_like(gates)),
        replacements.baseline(decoder, "calibration", ablation),
    ]
    clean, soft, full, baseline = _effects(anatomy, examples, tried)
    measured = Rows(examples.measured, anatomy.model.device)
    summary = measures.calibration_summary(soft, baseline, measured, decoder.keeps_error)
    return (
        summary | task_measures.on_calibration(soft, full, baseline, clean, examples)
        if examples.is_task
        else summary
    )


@torch.no_grad()
def of_concepts(
    anatomy: Anatomy, test: Batch, decoder: Decoder, clean: Tensor, concepts: list[int], ablation: Ablation
) -> tuple[list[float], Tensor]:
    """The effects of these concepts, and for a task the attributions of all."""
    removals = [concept_effects.without(decoder, clean, concept, ablation) for concept in concepts]
    measured = Rows(test.measured, anatomy.model.device)
    before, *after = _effects(anatomy, test, removals)
    effects = [
        float((before.score - effect.score if test.is_task else measured.repeated(effect.kl)).mean())
        for effect in after
    ]
    attributions = clean.new_zeros(len(decoder.matrix), dtype=torch.float64)
    for rows, batch in _batches(anatomy, test):
        by_activation = _gradient(
            anatomy, batch, decoder.site, clean[rows], lambda log_q, batch: _judged(log_q, batch)[0]
        )
        attributions += _gate_moments(batch, decoder, rows, by_activation, centred=True)[0]
    return effects, attributions / len(test)


def _effects(anatomy: Anatomy, examples: Batch, tried: Sequence[Replacement]) -> list[Effect]:
    """The effect of no change at all, followed by that of each replacement in `tried`."""

    def compare(batch: Batch, log_p: Tensor, log_q: Tensor) -> Tensor:
        kl = (log_p.exp() * (log_p - log_q)).sum(-1).clamp_min(0)
        correct = (log_q.argmax(-1) == batch.labels).double()
        by_position = _by_example(batch, torch.stack([kl, _cross_entropy(log_q, batch), correct], 1))
        return torch.cat([by_position, torch.stack(_judged(log_q, batch), 1)], 1)

    parts = []
    for rows, batch in _batches(anatomy, examples):
        log_p = _log_probabilities(anatomy, batch)
        compared = [compare(batch, log_p, log_p)]
        for replacement in tried:
            log_q = _log_probabilities(anatomy, batch, {replacement.site: replacement.activations(rows)})
            compared.append(compare(batch, log_p, log_q))
        parts.append(torch.stack(compared))
    return [Effect(*fields.T) for fields in torch.cat(parts, 1)]


def _batches(anatomy: Anatomy, examples: Batch) -> Iterator[tuple[slice, Batch]]:
    """Each batch, with the slice of its changed rows.

    Examples with several measured positions run in smaller batches, since their logits are large.
    """
    changed = Rows(examples.changed, anatomy.model.device)
    size = _BATCH_SIZE if examples.measured is None else 1
    if anatomy.model.num_parameters() < _TINY_MODEL:
        size *= _TINY_MODEL_FACTOR
    for indices in pieces(len(examples), size):
        yield changed.of(indices), examples.take(indices, anatomy.model.device)


def _by_example(batch: Batch, values: Tensor) -> Tensor:
    """Each example's mean over its measured positions."""
    return Rows(batch.measured, values.device).means(slice(0, len(batch)), values)


def _gate_moments(
    batch: Batch, decoder: Decoder, rows: slice, by_activation: Tensor, centred: bool = False
) -> Tensor:
    members = Rows(batch.changed, by_activation.device).members(slice(0, len(batch)), by_activation)
    return moments(decoder.slopes("test", rows, by_activation, members, centred))


def _log_probabilities(anatomy: Anatomy, batch: Batch, changes: Mapping[Site, Tensor] = {}) -> Tensor:
    return hook.logits(anatomy, batch, changes).double().log_softmax(-1)


def _cross_entropy(log_q: Tensor, batch: Batch) -> Tensor:
    return -log_q.gather(1, batch.labels[:, None])[:, 0]


def _mean_cross_entropy(log_q: Tensor, batch: Batch) -> Tensor:
    return _by_example(batch, _cross_entropy(log_q, batch))


def _judged(log_q: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each example's score and whether it is right: what `scoring.Scorer` computes, as a plain loop over candidates."""
    if not batch.is_task:
        score = -_mean_cross_entropy(log_q, batch)
        return score, torch.zeros_like(score)
    row_at = {tuple(place): row for row, place in enumerate(batch.is_measured().nonzero().tolist())}
    likeliest, scores, are_right = log_q.argmax(-1).tolist(), [], []
    for example, (candidates, predicted_at, answers) in enumerate(
        zip(*(part.tolist() for part in batch.all_candidates()), strict=True)
    ):
        # For each candidate, its tokens with the rows that predict them.
        paths = [
            [
                (row_at[example, position], token)
                for position, token in zip(positions, tokens, strict=True)
                if token != NO_TOKEN
            ]
            for tokens, positions in zip(candidates, predicted_at, strict=True)
            if tokens[0] != NO_TOKEN
        ]
        log_p = torch.stack([log_q[tuple(zip(*path, strict=True))].sum() for path in paths])
        if batch.has_foil:
            scores.append(log_p[:answers].logsumexp(0) - log_p[answers:].logsumexp(0))
            are_right.append(bool(log_p[:answers].max() > log_p[answers:].max()))
        else:
            scores.append(log_p.logsumexp(0))
            are_right.append(any(all(likeliest[row] == token for row, token in path) for path in paths))
    return torch.stack(scores), log_q.new_tensor(are_right)


@torch.no_grad()
def behaviour(anatomy: Anatomy, examples: Batch) -> tuple[Tensor, Tensor]:
    """Each example's score in the untouched model, and whether it is right."""
    parts = [_judged(_log_probabilities(anatomy, batch), batch) for _, batch in _batches(anatomy, examples)]
    return torch.cat([scores for scores, _ in parts]), torch.cat([are_right for _, are_right in parts])


def _logit_slopes(anatomy: Anatomy, batch: Batch, site: Site, clean: Tensor, changed: Tensor) -> Tensor:
    """The logits' derivative as the activation moves from `clean` towards `changed`."""
    return quadratic.slope(lambda values: hook.logits(anatomy, batch, {site: values}), clean, changed - clean)


@torch.enable_grad()
def _gradient(
    anatomy: Anatomy, batch: Batch, site: Site, values: Tensor, metric: Callable[[Tensor, Batch], Tensor]
) -> Tensor:
    """The gradient of the examples' summed `metric` with respect to the site's activations, when those are `values`."""
    values = values.clone().requires_grad_()
    by_example = metric(_log_probabilities(anatomy, batch, {site: values}), batch)
    return torch.autograd.grad(by_example.sum(), values)[0]
