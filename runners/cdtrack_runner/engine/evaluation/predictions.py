"""Predictions beside the untouched model's: their KL, cross-entropy and margin."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.evaluation import fisher
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.model.head import in_cache

# Keeps q / p within float32.
_LOG_FLOOR = -80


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


class Predictions:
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


def _cross_entropy(log_q: Tensor, gold: Tensor) -> Tensor:
    return -log_q.gather(-1, gold[:, None, None].expand(-1, log_q.shape[1], 1))[..., 0]
