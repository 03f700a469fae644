"""What replacing an activation does to each example's prediction."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.evaluation.predictions import Predictions
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.positions import Rows

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Replacement:
    layer: int
    activations: Callable[[slice], Tensor]  # for some changed rows of the split: (rows, d)
    same: Hashable = None  # if given, replacements that have it in common are equal, and are run once


@dataclass(frozen=True)
class Effect:
    """For each example, in float64: the mean over its measured positions."""

    kl: Tensor
    cross_entropy: Tensor
    correct: Tensor
    margin: Tensor  # a task's m

    def by_position(self, measured: Rows) -> "Effect":
        return Effect(*map(measured.repeated, vars(self).values()))


@dataclass(frozen=True)
class Survey:
    untouched: Effect
    entropy: Tensor
    effects: dict[Hashable, Effect]
    gradients: dict[
        Decoder, Tensor
    ]  # the `moments` of g: each example's cross-entropy, differentiated by the gates
    quadratics: dict[Hashable, Tensor]  # (n,): ½ δᵀGδ


def moments(values: Tensor) -> Tensor:
    """(2, K): the sums of values (n, K), and of their squares. All examples' values would be too many to keep."""
    return torch.stack([values.sum(0), values.square().sum(0)])


def survey(
    activations: Activations,
    split: str,
    replacements: Mapping[Hashable, Replacement],
    differentiated: Mapping[Decoder, Replacement] = {},
    expanded: Sequence[Hashable] = (),
) -> Survey:
    """One pass over the split for all replacements.

    The `differentiated` ones also get gradients, and those named in `expanded` the second-order estimate of their KL.
    """
    first: dict[Hashable, Hashable] = {}
    run_as = {key: first.setdefault(one.same or key, key) for key, one in replacements.items()}
    replacements = {key: replacements[key] for key in first.values()}
    quadratics: dict[Hashable, list[Tensor]] = {run_as[key]: [] for key in expanded}
    compared: dict[Hashable, list[Tensor]] = {key: [] for key in (*replacements, *differentiated)}
    gradients: dict[Decoder, Tensor] = {}
    untouched = []
    for chunk in activations.chunks(split):
        activations.progress(f"measuring on {split}", chunk.start, activations.size(split))
        predictions = Predictions(activations, chunk)
        with torch.no_grad():
            untouched.append(predictions.untouched())
            for keys, variants, layer in _portions(activations, chunk, replacements):
                _share_out(
                    compared, keys, predictions.compared(activations.resume(chunk, layer, variants)).unbind(2)
                )
        for decoders, variants, layer in _portions(activations, chunk, differentiated):
            with torch.enable_grad():
                final = activations.resume(chunk, layer, variants.requires_grad_())
                found, by_final = predictions.differentiated(final)
                (slopes,) = torch.autograd.grad(final, variants, by_final)
            _share_out(compared, decoders, found.unbind(2))
            for decoder, slope in zip(decoders, slopes.unbind(1), strict=True):
                members = activations.changed[split].members(chunk.rows, slope)
                terms = decoder.slopes(split, activations.changed_rows(chunk), slope, members)
                gradients[decoder] = moments(terms) + gradients.get(decoder, 0)
        try:
            for keys, variants, layer in _portions(
                activations, chunk, {key: replacements[key] for key in quadratics}
            ):
                _share_out(quadratics, keys, predictions.quadratic(layer, variants).unbind(1))
        except NotImplementedError as error:
            log.warning("kl_quadratic stays NULL for this model: %s", str(error).splitlines()[0])
            quadratics.clear()

    def effect(parts: list[Tensor]) -> Effect:
        return Effect(*require_finite(torch.cat(parts, 1), "the model's output"))

    return Survey(
        effect([found for found, _ in untouched]),
        torch.cat([entropy for _, entropy in untouched]),
        {key: effect(compared[run_as.get(key, key)]) for key in (*run_as, *differentiated)},
        {key: require_finite(sums, "the gates' gradients") for key, sums in gradients.items()},
        {
            key: require_finite(torch.cat(quadratics[run_as[key]]), "kl_quadratic")
            for key in expanded
            if quadratics
        },
    )


@torch.no_grad()
def margins(
    activations: Activations,
    split: str,
    replacements: Mapping[Hashable, Replacement],
    known: Mapping[Hashable, Tensor] = {},
) -> dict[Hashable, Tensor]:
    """Each example's m alone, which is far cheaper than a survey. `known` has, by `same`, those that need no pass."""
    distinct = {one.same or key: one for key, one in replacements.items() if one.same not in known}
    parts: dict[Hashable, list[Tensor]] = {key: [] for key in distinct}
    for chunk in activations.chunks(split) if distinct else ():
        activations.progress(f"measuring on {split}", chunk.start, activations.size(split))
        for keys, variants, layer in _portions(activations, chunk, distinct):
            _share_out(
                parts, keys, activations.margin(chunk, activations.resume(chunk, layer, variants)).unbind(1)
            )
    found = {key: require_finite(torch.cat(one), "the model's output").double() for key, one in parts.items()}
    return {
        key: known[one.same] if one.same in known else found[one.same or key]
        for key, one in replacements.items()
    }


def _portions(
    activations: Activations, chunk: Chunk, replacements: Mapping[Key, Replacement]
) -> Iterator[tuple[Sequence[Key], Tensor, int]]:
    rows = activations.changed_rows(chunk)
    for layer in sorted({replacement.layer for replacement in replacements.values()}):
        at_layer = [key for key, replacement in replacements.items() if replacement.layer == layer]
        for keys in activations.portions(at_layer, chunk):
            yield keys, torch.stack([replacements[key].activations(rows) for key in keys], 1), layer


def _share_out(
    lists: dict[Hashable, list[Tensor]], keys: Sequence[Hashable], values: Sequence[Tensor]
) -> None:
    for key, value in zip(keys, values, strict=True):
        lists[key].append(value)
