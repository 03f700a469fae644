"""What replacing an activation does to each example's prediction."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.evaluation import fisher
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.model.head import in_cache

log = logging.getLogger(__name__)

# Keeps q / p within float32.
_LOG_FLOOR = -80


@dataclass(frozen=True)
class Replacement:
    layer: int
    activations: Callable[[slice], Tensor]  # for some rows of the split: (n, d)
    same: Hashable = None  # if given, replacements that have it in common are equal, and are run once


@dataclass(frozen=True)
class Effect:
    """For each example, in float64."""

    kl: Tensor
    cross_entropy: Tensor
    correct: Tensor
    margin: Tensor  # a task's m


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
    gradients: dict[Hashable, Tensor]  # (n, d): of each example's cross-entropy by its activation
    quadratics: dict[Hashable, Tensor]  # (n,): ½ δᵀGδ


def survey(
    activations: Activations,
    split: str,
    replacements: Mapping[Hashable, Replacement],
    differentiated: Mapping[Hashable, Replacement] = {},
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
    gradients: dict[Hashable, list[Tensor]] = {key: [] for key in differentiated}
    untouched, entropy, examples = [], [], activations.examples[split]
    foils = examples.foil if examples.has_foil else None
    for chunk in activations.chunks(split):
        activations.progress(f"measuring on {split}", chunk.start, activations.size(split))
        gold = examples.gold[chunk.rows].to(activations.device)
        foil = None if foils is None else foils[chunk.rows].to(activations.device)
        log_p = activations.head.log_probabilities(activations.final(split)[chunk.rows])
        untouched.append(compare(log_p[:, None], log_p, gold, foil)[..., 0])
        entropy.append(-(log_p.exp() * log_p).sum(-1).double())
        for group in (replacements, differentiated):
            for keys, variants, layer in _portions(activations, chunk, group):
                with torch.set_grad_enabled(group is differentiated):
                    variants.requires_grad_(group is differentiated)
                    logits = activations.head.logits(activations.resume(chunk, layer, variants))
                    if group is differentiated:
                        loss = _cross_entropy(logits.log_softmax(-1), gold).sum()
                        (slopes,) = torch.autograd.grad(loss, variants)
                        _share_out(gradients, keys, slopes.unbind(1))
                _share_out(compared, keys, compare(logits.detach(), log_p, gold, foil).unbind(2))
        try:
            for keys, variants, layer in _portions(
                activations, chunk, {key: replacements[key] for key in quadratics}
            ):
                _share_out(
                    quadratics, keys, _quadratic(activations, chunk, layer, variants, log_p.exp()).unbind(1)
                )
        except NotImplementedError as error:
            log.warning("kl_quadratic stays NULL for this model: %s", str(error).splitlines()[0])
            quadratics.clear()

    def effect(parts: list[Tensor]) -> Effect:
        return Effect(*require_finite(torch.cat(parts, 1), "the model's output"))

    return Survey(
        effect(untouched),
        torch.cat(entropy),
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


def _quadratic(activations: Activations, chunk: Chunk, layer: int, variants: Tensor, p: Tensor) -> Tensor:
    true = activations.activation(chunk.split, layer)[chunk.rows, None].expand_as(variants)
    head = activations.head
    slopes = fisher.slope(lambda a: head.features(activations.resume(chunk, layer, a)), true, variants - true)
    return torch.cat([fisher.quadratic(*block) for block in in_cache(head.logit_slopes(slopes), p)]).double()


def _cross_entropy(log_q: Tensor, gold: Tensor) -> Tensor:
    return -log_q.gather(-1, gold[:, None, None].expand(-1, log_q.shape[1], 1))[..., 0]


def _portions(
    activations: Activations, chunk: Chunk, replacements: Mapping[Hashable, Replacement]
) -> Iterator[tuple[Sequence[Hashable], Tensor, int]]:
    for layer in sorted({replacement.layer for replacement in replacements.values()}):
        at_layer = [key for key, replacement in replacements.items() if replacement.layer == layer]
        for keys in activations.portions(at_layer, chunk):
            yield keys, torch.stack([replacements[key].activations(chunk.rows) for key in keys], 1), layer


def _share_out(
    lists: dict[Hashable, list[Tensor]], keys: Sequence[Hashable], values: Sequence[Tensor]
) -> None:
    for key, value in zip(keys, values, strict=True):
        lists[key].append(value)
