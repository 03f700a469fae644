"""The effect of ablating one concept alone, while the rest of the activation stays as it is."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cdtrack_runner.engine import ablations
from cdtrack_runner.engine.ablations import Ablation
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.engine.evaluation.effects import moments, survey, task_scores
from cdtrack_runner.engine.evaluation.replacements import Replacement, removed
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.metrics import Score
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

# How many concepts of a dictionary get a measured effect.
MEASURED = 32


class ConceptEffect(NamedTuple):
    concept: int
    attribution: float | None  # for a task: the gradient's estimate of the effect
    effect: float | None = None  # for a task the fall in the score, and for plain text the KL
    effect_low: float | None = None
    effect_high: float | None = None


def measure(subject: Subject, site: Site, dictionary: AnyDictionary, seed: int) -> list[ConceptEffect]:
    """A row for every stored concept. Gradients estimate all effects, and the `MEASURED` largest are then measured."""
    decoder, split = Decoder.of(site, dictionary).under(subject.ablation), subject.splits["test"]
    is_task, stored = split.examples.is_task, dictionary.stored.to(subject.device)
    attributions, squares = _estimated_falls(subject, decoder) / len(split)
    # On plain text the effect is a KL, whose gradient is zero at the clean activation. Its second-order term grows
    # with the squared gradient of a label's log-probability, so that ranks the concepts.
    estimates = attributions.abs() if is_task else squares
    largest = stored[estimates[stored].argsort(descending=True, stable=True)[:MEASURED]].tolist()

    clean, ablation = subject.clean.at(site, "test"), ablations.baseline(subject, site)
    # A concept with a zero atom is not run. Its effect is exactly zero, and a pass would measure only rounding.
    removals: dict[Hashable, Replacement] = {
        concept: without(decoder, clean, concept, ablation)
        for concept in largest
        if decoder.matrix[concept].any()
    }
    if is_task:
        clean_scores = Score(subject).clean("test").double()
        effects = {
            concept: clean_scores - scores
            for concept, scores in task_scores(subject, "test", removals).items()
        }
    else:
        effects = {
            concept: effect.kl for concept, effect in survey(subject, "test", removals).effects.items()
        }

    rows = {
        concept: ConceptEffect(concept, attribution if is_task else None)
        for concept, attribution in zip(stored.tolist(), attributions[stored].tolist(), strict=True)
    }
    # A task's score counts once for each example. A KL counts once for each measured position.
    weighted = (lambda values: values) if is_task else split.measured.repeated
    documents = weighted(split.examples.document)
    interval = intervals.mean_interval if is_task else intervals.kl_interval
    for concept in largest:
        values = weighted(effects.get(concept, attributions.new_zeros(len(split))))
        low, high = interval("effect", values, documents, seed).values()
        rows[concept] = rows[concept]._replace(effect=float(values.mean()), effect_low=low, effect_high=high)
    return list(rows.values())


def without(decoder: Decoder, clean: Tensor, concept: int, ablation: Ablation) -> Replacement:
    """The clean test activations with this one concept ablated."""
    chosen = torch.arange(len(decoder.matrix), device=decoder.matrix.device) == concept
    return removed(decoder, clean, chosen, ablation)


def _estimated_falls(subject: Subject, decoder: Decoder) -> Tensor:
    """(2, K): the sums over the test examples of each concept's attribution, and of its square.

    The attribution is the gradient's estimate of how far the score falls when the concept is ablated.
    """
    sums = torch.zeros(2, len(decoder.matrix), dtype=torch.float64, device=subject.device)
    for chunk in subject.chunker.chunks(subject.splits["test"]):
        compute = partial(_gradient_of_score, subject, decoder.site, chunk)
        # A site's dictionaries share the gradient. At all positions it is too large to keep.
        key = "gradient of the score", decoder.site, chunk
        gradient = compute() if subject.all_positions else subject.once(key, compute)
        members = chunk.split.changed.members(chunk.indices, gradient)
        sums += moments(decoder.slopes("test", chunk.changed_rows, gradient, members, centred=True))
    return sums


@torch.enable_grad()
def _gradient_of_score(subject: Subject, site: Site, chunk: Chunk) -> Tensor:
    clean = subject.clean.at_chunk(site, chunk)[:, None].clone().requires_grad_()
    scores = Score(subject)(subject.resume(chunk, {site: clean}), chunk)
    return require_finite(
        torch.autograd.grad(scores.sum(), clean)[0][:, 0], "the gradient of the logit difference"
    )
