"""What replacing an activation does to each example's prediction."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cdtrack_runner.engine import fisher
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.subject import Chunk, Subject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replacement:
    layer: int
    activations: Callable[[slice], Tensor]  # for some rows of the split: (n, d)


@dataclass(frozen=True)
class Effect:
    """For each example, in float64."""

    kl: Tensor
    cross_entropy: Tensor
    correct: Tensor


def compare(log_p: Tensor, log_q: Tensor, gold: Tensor) -> Tensor:
    """From log-probabilities (n, V) and (n, m, V) to the fields of `Effect`, as (3, n, m)."""
    p = log_p.exp()
    # Rounding can leave a true zero just below it.
    kl = ((p * log_p).sum(-1, keepdim=True) - (log_q @ p[..., None])[..., 0]).clamp_min(0)
    return torch.stack([kl, _cross_entropy(log_q, gold), (log_q.argmax(-1) == gold[:, None]).to(kl)])


@dataclass(frozen=True)
class Survey:
    untouched: Effect
    entropy: Tensor
    effects: dict[Hashable, Effect]
    gradients: dict[Hashable, Tensor]  # (n, d): of each example's cross-entropy by its activation
    quadratics: dict[Hashable, Tensor]  # (n,): ½ δᵀGδ


def survey(
    subject: Subject,
    split: str,
    replacements: Mapping[Hashable, Replacement],
    differentiated: Mapping[Hashable, Replacement] = {},
    expanded: Sequence[Hashable] = (),
) -> Survey:
    """One pass over the split for all replacements.

    The `differentiated` ones also get gradients, and those named in `expanded` the second-order estimate of their KL.
    """
    quadratics: dict[Hashable, list[Tensor]] = {key: [] for key in expanded}
    compared: dict[Hashable, list[Tensor]] = {key: [] for key in (*replacements, *differentiated)}
    gradients: dict[Hashable, list[Tensor]] = {key: [] for key in differentiated}
    untouched, entropy = [], []
    for chunk in subject.chunks(split):
        subject.progress(f"measuring on {split}", chunk.start, subject.size(split))
        gold = subject.examples[split].gold[chunk.rows].to(subject.device)
        log_p = subject.head.log_probabilities(subject.final(split)[chunk.rows])
        untouched.append(compare(log_p, log_p[:, None], gold)[..., 0])
        entropy.append(-(log_p.exp() * log_p).sum(-1))
        for group in (replacements, differentiated):
            for keys, variants, layer in _portions(subject, chunk, group):
                with torch.set_grad_enabled(group is differentiated):
                    variants.requires_grad_(group is differentiated)
                    log_q = subject.head.log_probabilities(subject.resume(chunk, layer, variants))
                    if group is differentiated:
                        (slopes,) = torch.autograd.grad(_cross_entropy(log_q, gold).sum(), variants)
                        _share_out(gradients, keys, slopes.unbind(1))
                _share_out(compared, keys, compare(log_p, log_q.detach(), gold).unbind(2))
        try:
            for keys, variants, layer in _portions(
                subject, chunk, {key: replacements[key] for key in quadratics}
            ):
                _share_out(
                    quadratics, keys, _quadratic(subject, chunk, layer, variants, log_p.exp()).unbind(1)
                )
        except NotImplementedError as error:
            log.warning("kl_quadratic stays NULL for this model: %s", str(error).splitlines()[0])
            quadratics.clear()

    def effect(parts: list[Tensor]) -> Effect:
        return Effect(*require_finite(torch.cat(parts, 1), "the model's output"))

    return Survey(
        effect(untouched),
        torch.cat(entropy),
        {key: effect(parts) for key, parts in compared.items()},
        {key: require_finite(torch.cat(parts), "the gates' gradients") for key, parts in gradients.items()},
        {key: require_finite(torch.cat(parts), "kl_quadratic") for key, parts in quadratics.items()},
    )


def _quadratic(subject: Subject, chunk: Chunk, layer: int, variants: Tensor, p: Tensor) -> Tensor:
    true = subject.activation(chunk.split, layer)[chunk.rows, None].expand_as(variants)
    head = subject.head
    slopes = fisher.slope(lambda a: head.features(subject.resume(chunk, layer, a)), true, variants - true)
    return fisher.quadratic(p.to(slopes), slopes if head.weight is None else slopes @ head.weight.T).double()


def _cross_entropy(log_q: Tensor, gold: Tensor) -> Tensor:
    return -log_q.gather(-1, gold[:, None, None].expand(-1, log_q.shape[1], 1))[..., 0]


def _portions(
    subject: Subject, chunk: Chunk, replacements: Mapping[Hashable, Replacement]
) -> Iterator[tuple[Sequence[Hashable], Tensor, int]]:
    for layer in sorted({replacement.layer for replacement in replacements.values()}):
        at_layer = [key for key, replacement in replacements.items() if replacement.layer == layer]
        for keys in subject.portions(at_layer, chunk):
            yield keys, torch.stack([replacements[key].activations(chunk.rows) for key in keys], 1), layer


def _share_out(
    lists: dict[Hashable, list[Tensor]], keys: Sequence[Hashable], values: Sequence[Tensor]
) -> None:
    for key, value in zip(keys, values, strict=True):
        lists[key].append(value)
