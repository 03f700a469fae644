"""What replacing an activation does to each example's prediction."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.evaluation.predictions import Predictions
from cdtrack_runner.engine.evaluation.replacements import Replacement
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.metrics import Score
from cdtrack_runner.engine.positions import Rows
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Effect:
    """How the model predicts under one replacement. Each field is (n,) in float64: an example's mean over its measured positions."""

    kl: Tensor
    cross_entropy: Tensor
    correct: Tensor  # 1 where the likeliest token is the gold label
    # For a task: the score and whether the example is answered right (see `scoring`). These two belong to the whole
    # example, and are not means over its positions.
    score: Tensor
    is_right: Tensor

    def by_position(self, measured: Rows) -> "Effect":
        """Each example's values once for each of its positions, so that all positions weigh alike in a mean."""
        return Effect(*map(measured.repeated, vars(self).values()))


@dataclass(frozen=True)
class Survey:
    """All that one pass over a split has measured."""

    clean: Effect
    entropy: Tensor  # (n,), of the clean prediction
    effects: dict[Hashable, Effect]
    # For each decoder: the `moments` of the examples' gradients of the cross-entropy with respect to the gates.
    gradients: dict[Decoder, Tensor]
    quadratics: dict[Hashable, Tensor]  # (n,): the KL's second-order estimate: see `quadratic`


def moments(values: Tensor) -> Tensor:
    """(2, K): the sums over the examples of `values` (n, K), and of their squares.

    Keeping every value would take too much memory.
    """
    return torch.stack([values.sum(0), values.square().sum(0)])


def survey(
    subject: Subject,
    split: str,
    replacements: Mapping[Hashable, Replacement],
    differentiated: Mapping[Decoder, Replacement] = {},
    estimated: Sequence[Hashable] = (),
) -> Survey:
    """Measures all replacements in one pass over the split, so that each chunk's clean pass is run once.

    The replacements in `differentiated` are measured too, and also give the gradients of their decoder's gates.
    `estimated` has the keys of the `replacements` that also get the second-order estimate of their KL.
    """
    # Replacements with the same identity are equal, so only the first is run. `run_as` maps each key to that one's.
    first_key: dict[Hashable, Hashable] = {}
    run_as = {
        key: first_key.setdefault(replacement.identity or key, key)
        for key, replacement in replacements.items()
    }
    distinct = {key: replacements[key] for key in first_key.values()}
    to_estimate = {run_as[key]: distinct[run_as[key]] for key in estimated}

    clean_parts, entropy_parts = [], []
    effect_parts: dict[Hashable, list[Tensor]] = defaultdict(list)
    quadratic_parts: dict[Hashable, list[Tensor]] = defaultdict(list)
    gradients: dict[Decoder, Tensor] = {}
    for chunk in _chunks(subject, split):
        predictions = Predictions(subject, chunk)
        with torch.no_grad():
            clean, entropy = predictions.clean()
            clean_parts.append(clean)
            entropy_parts.append(entropy)
            for keys, site, variants in _portions(subject, chunk, distinct):
                compared = predictions.compared(subject.resume(chunk, {site: variants}))
                _append_each(effect_parts, keys, compared.unbind(2))
        for decoders, site, variants in _portions(subject, chunk, differentiated):
            with torch.enable_grad():
                final = subject.resume(chunk, {site: variants.requires_grad_()})
                compared, by_final = predictions.differentiated(final)
                (by_variant,) = torch.autograd.grad(final, variants, by_final)
            _append_each(effect_parts, decoders, compared.unbind(2))
            for decoder, by_activation in zip(decoders, by_variant.unbind(1), strict=True):
                members = chunk.split.changed.members(chunk.indices, by_activation)
                by_gate = decoder.slopes(split, chunk.changed_rows, by_activation, members)
                gradients[decoder] = moments(by_gate) + gradients.get(decoder, 0)
        try:
            for keys, site, variants in _portions(subject, chunk, to_estimate):
                _append_each(quadratic_parts, keys, predictions.quadratic(site, variants).unbind(1))
        except NotImplementedError as error:
            # Some operation of this model has no forward-mode derivative.
            log.warning("kl_quadratic stays NULL for this model: %s", str(error).splitlines()[0])
            to_estimate, estimated = {}, ()

    def effect(parts: list[Tensor]) -> Effect:
        return Effect(*require_finite(torch.cat(parts, 1), "the model's output"))

    return Survey(
        effect(clean_parts),
        torch.cat(entropy_parts),
        {key: effect(effect_parts[run_as.get(key, key)]) for key in (*replacements, *differentiated)},
        {decoder: require_finite(sums, "the gates' gradients") for decoder, sums in gradients.items()},
        {key: require_finite(torch.cat(quadratic_parts[run_as[key]]), "kl_quadratic") for key in estimated},
    )


@torch.no_grad()
def task_scores(
    subject: Subject,
    split: str,
    replacements: Mapping[Hashable, Replacement],
    known: Mapping[Hashable, Tensor] = {},
) -> dict[Hashable, Tensor]:
    """Each example's score (n,) under each replacement. It needs no KL, and so is far cheaper than `survey`.

    `known` has scores that were measured before, by their replacement's identity. Those replacements are not run
    again.
    """
    identities = {key: replacement.identity or key for key, replacement in replacements.items()}
    to_run = {identity: replacements[key] for key, identity in identities.items() if identity not in known}
    score = Score(subject)
    parts: dict[Hashable, list[Tensor]] = defaultdict(list)
    for chunk in _chunks(subject, split) if to_run else ():
        for keys, site, variants in _portions(subject, chunk, to_run):
            _append_each(parts, keys, score(subject.resume(chunk, {site: variants}), chunk).unbind(1))
    scores = {
        **known,
        **{
            identity: require_finite(torch.cat(parts[identity]), "the model's output").double()
            for identity in to_run
        },
    }
    return {key: scores[identity] for key, identity in identities.items()}


def _chunks(subject: Subject, split: str) -> Iterator[Chunk]:
    for chunk in subject.chunker.chunks(subject.splits[split]):
        subject.progress(f"measuring on {split}", chunk.start, len(chunk.split))
        yield chunk


def _portions(
    subject: Subject, chunk: Chunk, replacements: Mapping[Key, Replacement]
) -> Iterator[tuple[Sequence[Key], Site, Tensor]]:
    """Groups of replacements that can run together: their keys, their site, and their activations (rows, m, d)."""
    for site in sorted({replacement.site for replacement in replacements.values()}):
        at_site = [key for key, replacement in replacements.items() if replacement.site == site]
        for keys in subject.chunker.portions(at_site, chunk):
            yield (
                keys,
                site,
                torch.stack([replacements[key].activations(chunk.changed_rows) for key in keys], 1),
            )


def _append_each(
    lists: dict[Hashable, list[Tensor]], keys: Sequence[Hashable], values: Sequence[Tensor]
) -> None:
    for key, value in zip(keys, values, strict=True):
        lists[key].append(value)
