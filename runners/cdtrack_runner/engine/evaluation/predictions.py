"""Comparing predictions with the clean one: their KL, cross-entropy, correctness and score."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from cdtrack_runner.engine import metrics, tables
from cdtrack_runner.engine.evaluation import quadratic
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.model.head import in_cache
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

# The least log p that is used. It keeps q / p from overflowing float32.
_LOG_FLOOR = -80


def compare(logits: Tensor, log_p: Tensor, gold: Tensor, foil: Tensor | None = None) -> Tensor:
    """From q's logits (n, m, V) and log p (n, V) to `Effect`'s kl, cross_entropy, correct and score, as (4, n, m).

    With r = log(q / p), the KL is summed as p (e^r - 1 - r). No term is negative, and errors in normalising p or q
    count only in second order. So float32 resolves a KL of 1e-9, where the usual sum stops near 1e-6.
    """
    parts = []
    for block, floored, labels, *foils in in_cache(
        logits, log_p.clamp_min(_LOG_FLOOR), gold, *([] if foil is None else [foil])
    ):
        log_q = block.log_softmax(-1)
        cross_entropy = _cross_entropy(log_q, labels)
        score = _cross_entropy(log_q, foils[0]) - cross_entropy if foils else -cross_entropy
        # An arg max is slower than a max. It is needed only to break ties, if some gold label has the largest logit.
        correct = log_q.amax(-1) == -cross_entropy
        if correct.any():
            correct = block.max(-1).indices == labels[:, None]
        ratio = log_q.sub_(floored[:, None])
        kl = ratio.expm1().sub_(ratio).mul_(floored.exp()[:, None]).sum(-1)
        parts.append(torch.stack([kl.clamp_min(0), cross_entropy, correct.to(kl), score]))
    return torch.cat(parts, 1).double()


class Predictions:
    """Compares predictions for one chunk with its clean ones. Logits are made for a few positions at a time."""

    def __init__(self, subject: Subject, chunk: Chunk) -> None:
        self._subject, self._chunk = subject, chunk
        self._gold = chunk.split.gold[chunk.measured_rows]
        self._foils = None if chunk.split.foils is None else chunk.split.foils[chunk.measured_rows]
        head, final = subject.head, subject.clean.final_of(chunk)
        self._head, self._final = head, final
        self._log_p = lru_cache(1)(lambda start, stop: head.log_probabilities(final[start:stop]))

    def clean(self) -> tuple[Tensor, Tensor]:
        """The fields of `Effect` (5, n) when nothing is changed, and the entropy (n,)."""

        def of_part(rows: slice, _variants: slice, log_p: Tensor) -> Tensor:
            entropy = -(log_p.exp() * log_p).sum(-1).double()
            return torch.cat([self._compare(log_p[:, None], log_p, rows), entropy[None, :, None]])

        fields = self._by_example(of_part, 1)
        return self._judged(fields[:4], self._final[:, None])[..., 0], fields[4, :, 0]

    def compared(self, final: Tensor) -> Tensor:
        """The fields of `Effect`, (5, n, m), for m variants of the last block's output."""

        def of_part(rows: slice, variants: slice, log_p: Tensor) -> Tensor:
            return self._compare(self._head.logits(final[rows, variants]), log_p, rows)

        return self._judged(self._by_example(of_part, final.shape[1]), final)

    def differentiated(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """The result of `compared`, and the gradient of the examples' summed cross-entropies with respect to `final`."""
        by_final = torch.zeros_like(final)

        def of_part(rows: slice, variants: slice, log_p: Tensor) -> Tensor:
            part = final[rows, variants].detach().requires_grad_()
            logits = self._head.logits(part)
            loss = _cross_entropy(logits.log_softmax(-1), self._gold[rows]).sum()
            (by_final[rows, variants],) = torch.autograd.grad(loss, part)
            return self._compare(logits.detach(), log_p, rows)

        fields = self._judged(self._by_example(of_part, final.shape[1]), final.detach())
        return fields, self._chunk.split.measured.weighted(self._chunk.indices, by_final)

    def quadratic(self, site: Site, changed: Tensor) -> Tensor:
        """(n, m): the second-order estimate of the KL, for m variants of the site's activations."""
        subject, chunk = self._subject, self._chunk
        clean = subject.clean.at_chunk(site, chunk)[:, None].expand_as(changed)
        with quadratic.plain_experts(subject.network.anatomy.model):
            final_slopes = quadratic.slope(
                lambda values: subject.resume(chunk, {site: values}), clean, changed - clean
            )

        def of_part(rows: slice, variants: slice, log_p: Tensor) -> Tensor:
            along = final_slopes[rows, variants]
            feature_slopes = quadratic.slope(
                self._head.features, self._final[rows, None].expand_as(along), along
            )
            blocks = in_cache(self._head.logit_slopes(feature_slopes), log_p.exp())
            return torch.cat([quadratic.kl(*block) for block in blocks]).double()[None]

        return self._by_example(of_part, changed.shape[1])[0]

    def _judged(self, fields: Tensor, final: Tensor) -> Tensor:
        """Appends `is_right` to the four fields of `compare`.

        If the task has lists of candidates, or candidates of several tokens, the score also comes from `scoring`,
        since `compare` knows only one gold token and one foil.
        """
        if self._chunk.split.examples.candidates is None:
            is_right = fields[2] if self._foils is None else (fields[3] > 0).double()
            return torch.cat([fields, is_right[None]])
        scored = metrics.scorer(self._subject, self._chunk).judged(final)
        return torch.cat([fields[:3], torch.stack([scored.score.double(), scored.is_right.double()])])

    def _compare(self, logits: Tensor, log_p: Tensor, rows: slice) -> Tensor:
        return compare(logits, log_p, self._gold[rows], None if self._foils is None else self._foils[rows])

    def _by_example(self, of_part: Callable[[slice, slice, Tensor], Tensor], count: int) -> Tensor:
        """(fields, n, count): each example's mean over its measured rows, for `count` variants, computed in parts.

        `of_part` takes a slice of rows, a slice of variants and those rows' log p. It returns
        (fields, rows, variants).
        """
        most, parts = self._subject.chunker.limits.logits, []
        for rows in tables.pieces(len(self._final), most):
            log_p = self._log_p(rows.start, rows.stop)
            groups = tables.pieces(count, most // max(1, len(log_p)))
            parts.append(torch.cat([of_part(rows, variants, log_p) for variants in groups], 2))
        by_row = torch.cat(parts, 1).transpose(0, 1)
        return self._chunk.split.measured.means(self._chunk.indices, by_row).transpose(0, 1)


def _cross_entropy(log_q: Tensor, gold: Tensor) -> Tensor:
    return -log_q.gather(-1, gold[:, None, None].expand(-1, log_q.shape[1], 1))[..., 0]
