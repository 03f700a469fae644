"""What each concept does alone: it moves to its train mean, and the rest of the activation stays."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.engine.evaluation.effects import Replacement, margins, moments, survey
from cdtrack_runner.engine.evaluation.replacements import removed
from cdtrack_runner.engine.intervention.activations import Activations, Chunk

MEASURED = 32


class ConceptEffect(NamedTuple):
    concept: int
    attribution: float | None
    effect: float | None = None
    effect_low: float | None = None
    effect_high: float | None = None


def measure(
    activations: Activations, layer: int, dictionary: AnyDictionary, seed: int
) -> list[ConceptEffect]:
    """Every stored concept. Those whose estimate is largest are measured: for a task the fall in m, for plain text the KL."""
    decoder, test = Decoder.of(layer, dictionary), activations.examples["test"]
    stored = dictionary.stored.to(activations.device)
    attribution, squares = _estimates(activations, decoder) / len(test)
    # A KL has no first order. To the second it goes with the squared slope of a label's log-probability.
    estimate = attribution.abs() if test.is_task else squares
    chosen = stored[estimate[stored].argsort(descending=True, stable=True)[:MEASURED]].tolist()

    true = activations.activation("test", layer)
    # A dead concept's effect is zero, where a pass would give rounding.
    moved: dict[Hashable, Replacement] = {
        concept: alone(decoder, true, concept) for concept in chosen if decoder.matrix[concept].any()
    }
    if test.is_task:
        clean = activations.clean_margin("test").double()
        found = {concept: clean - one for concept, one in margins(activations, "test", moved).items()}
    else:
        found = {concept: one.kl for concept, one in survey(activations, "test", moved).effects.items()}
    measured = activations.measured["test"]
    values = [measured.repeated(found.get(concept, attribution.new_zeros(len(test)))) for concept in chosen]
    means = intervals.resampled(values, measured.repeated(test.document), seed)

    rows = {
        concept: ConceptEffect(concept, one if test.is_task else None)
        for concept, one in zip(stored.tolist(), attribution[stored].tolist(), strict=True)
    }
    for place, concept in enumerate(chosen):
        low, high = intervals.ends("effect", means[place] if means else None).values()
        rows[concept] = rows[concept]._replace(
            effect=float(values[place].mean()), effect_low=low, effect_high=high
        )
    return list(rows.values())


def alone(decoder: Decoder, true: Tensor, concept: int) -> Replacement:
    return removed(decoder, true, torch.arange(len(decoder.matrix), device=decoder.matrix.device) == concept)


def _estimates(activations: Activations, decoder: Decoder) -> Tensor:
    """The `moments` of each test example's estimated fall in m."""
    sums = torch.zeros(2, len(decoder.matrix), dtype=torch.float64, device=activations.device)
    for chunk in activations.chunks("test"):
        compute = partial(_gradient, activations, chunk, decoder.layer)
        # A layer's dictionaries share it, unless it is too large to keep.
        key = "margin's gradient", decoder.layer, chunk
        gradient = compute() if activations.all_positions else activations.once(key, compute)
        members = activations.changed["test"].members(chunk.rows, gradient)
        sums += moments(
            decoder.slopes("test", activations.changed_rows(chunk), gradient, members, centred=True)
        )
    return sums


@torch.enable_grad()
def _gradient(activations: Activations, chunk: Chunk, layer: int) -> Tensor:
    true = activations.activation_of(chunk, layer)[:, None].clone().requires_grad_()
    margin = activations.margin(chunk, activations.resume(chunk, layer, true))
    return require_finite(
        torch.autograd.grad(margin.sum(), true)[0][:, 0], "the gradient of the logit difference"
    )
