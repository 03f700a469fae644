"""What replacing an activation does to each example's prediction."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.evaluation import fisher
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.model.head import in_cache
from cdtrack_runner.engine.positions import Rows

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)

# Keeps q / p within float32.
_LOG_FLOOR = -80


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


def compare(logits: Tensor, log_p: Tensor, gold: Tensor, foil: Tensor | None = None) -> Tensor:
    """From q's logits (n, m, V) and log p (n, V) to the fields of `Effect`, as (4, n, m).

    With r = log(q / p), KL is summed as p (e^r - 1 - r). No term is negative and errors in normalising p or q
    count only in second order, so float32 resolves a KL of 1e-9, where the usual sum stops near 1e-6.
    """
    parts = []
    for block, floored, labels, *foils in in_cache(
        logits, log_p.clamp_min(_LOG_FLOOR), gold, *([] if foil is None else [foil])
    ):
        log_q = block.log_softmax(-1)
        cross_entropy = _cross_entropy(log_q, labels)
        margin = _cross_entropy(log_q, foils[0]) - cross_entropy if foils else -cross_entropy
        # Finding where the maximum lies is slow, and matters only if the gold label may be tied for it.
        correct = log_q.amax(-1) == -cross_entropy
        if correct.any():
            correct = block.max(-1).indices == labels[:, None]
        ratio = log_q.sub_(floored[:, None])
        kl = ratio.expm1().sub_(ratio).mul_(floored.exp()[:, None]).sum(-1)
        parts.append(torch.stack([kl.clamp_min(0), cross_entropy, correct.to(kl), margin]))
    return torch.cat(parts, 1).double()


@dataclass(frozen=True)
class Survey:
    untouched: Effect
    entropy: Tensor
    effects: dict[Hashable, Effect]
    gradients: dict[Decoder, Tensor]  # g (n, K): of each example's cross-entropy by the gates
    quadratics: dict[Hashable, Tensor]  # (n,): ½ δᵀGδ


class _Predictions:
    """A chunk's untouched predictions, and others beside them. Logits are made for a few positions at a time."""

    def __init__(self, activations: Activations, chunk: Chunk) -> None:
        self._activations, self._chunk, self._measured = activations, chunk, activations.measured[chunk.split]
        self._gold, self._foil = activations.labels(chunk)
        head, final = activations.head, activations.final_of(chunk)
        self._head, self._final = head, final
        self._log_p = lru_cache(1)(lambda start, stop: head.log_probabilities(final[start:stop]))

    def untouched(self) -> tuple[Tensor, Tensor]:
        """The fields of `Effect` (4, n), and the entropy."""

        def of(rows: slice, _masks: slice, log_p: Tensor) -> Tensor:
            entropy = -(log_p.exp() * log_p).sum(-1).double()
            return torch.cat([self._compare(log_p[:, None], log_p, rows), entropy[None, :, None]])

        found = self._by_example(of, 1)[..., 0]
        return found[:4], found[4]

    def compared(self, final: Tensor) -> Tensor:
        """(4, n, m)"""
        return self._by_example(
            lambda rows, masks, log_p: self._compare(self._head.logits(final[rows, masks]), log_p, rows),
            final.shape[1],
        )

    def differentiated(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """The same, and the gradient by `final` of the sum of the examples' cross-entropies."""
        slopes = torch.zeros_like(final)

        def of(rows: slice, masks: slice, log_p: Tensor) -> Tensor:
            part = final[rows, masks].detach().requires_grad_()
            logits = self._head.logits(part)
            loss = _cross_entropy(logits.log_softmax(-1), self._gold[rows]).sum()
            (slopes[rows, masks],) = torch.autograd.grad(loss, part)
            return self._compare(logits.detach(), log_p, rows)

        found = self._by_example(of, final.shape[1])
        return found, self._measured.weighted(self._chunk.rows, slopes)

    def quadratic(self, layer: int, variants: Tensor) -> Tensor:
        """(n, m)"""
        true = self._activations.activation_of(self._chunk, layer)[:, None].expand_as(variants)
        with fisher.plain_experts(self._activations.network.anatomy.model):
            moved = fisher.slope(
                lambda a: self._activations.resume(self._chunk, layer, a), true, variants - true
            )

        def of(rows: slice, masks: slice, log_p: Tensor) -> Tensor:
            along = moved[rows, masks]
            slopes = fisher.slope(self._head.features, self._final[rows, None].expand_as(along), along)
            blocks = in_cache(self._head.logit_slopes(slopes), log_p.exp())
            return torch.cat([fisher.quadratic(*block) for block in blocks]).double()[None]

        return self._by_example(of, variants.shape[1])[0]

    def _compare(self, logits: Tensor, log_p: Tensor, rows: slice) -> Tensor:
        return compare(logits, log_p, self._gold[rows], None if self._foil is None else self._foil[rows])

    def _by_example(self, of: Callable[[slice, slice, Tensor], Tensor], count: int) -> Tensor:
        """From `of`, which gives (fields, rows, variants) for some of each, to (fields, n, count)."""
        most, parts = self._activations.limits.logits, []
        for rows in tables.pieces(len(self._final), most):
            log_p = self._log_p(rows.start, rows.stop)
            groups = tables.pieces(count, most // max(1, len(log_p)))
            parts.append(torch.cat([of(rows, masks, log_p) for masks in groups], 2))
        return self._measured.means(self._chunk.rows, torch.cat(parts, 1).transpose(0, 1)).transpose(0, 1)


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
    gradients: dict[Decoder, list[Tensor]] = {key: [] for key in differentiated}
    untouched = []
    for chunk in activations.chunks(split):
        activations.progress(f"measuring on {split}", chunk.start, activations.size(split))
        predictions = _Predictions(activations, chunk)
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
                terms = decoder.slopes(split, activations.changed_rows(chunk), slope)
                gradients[decoder].append(activations.changed[split].sums(chunk.rows, terms))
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
        {key: require_finite(torch.cat(parts), "the gates' gradients") for key, parts in gradients.items()},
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


def _cross_entropy(log_q: Tensor, gold: Tensor) -> Tensor:
    return -log_q.gather(-1, gold[:, None, None].expand(-1, log_q.shape[1], 1))[..., 0]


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
