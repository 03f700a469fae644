"""From the last block's output to the distribution over the vocabulary, and divergences between two of those."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.kernels import Linear, linear
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import bypassed, edited, with_hidden
from cdtrack_runner.engine.tables import sent

# Logits are made this many at a time on a CPU, so that they stay in its cache.
_CPU_TILE = 2**19
# Up to this many candidate tokens for each row, `logits_of` gathers their weights. With more, a product is faster.
_FEW_FOR_A_ROW = 8


@dataclass(frozen=True)
class Anchor:
    """All that KL(p ‖ q) needs of the clean prediction p.

    Let A(f) be the logsumexp of the logits, as a function of the head's features f. Then KL(p ‖ q) is A at q's
    features, less the tangent of A at p's features: `A(f) - f · slope - level`. With a linear head that takes d + 1
    numbers for each example, where p itself takes V.
    """

    slope: Tensor  # (n, 1, features): the mean of the unembedding's rows, weighted by p
    level: Tensor  # (n, 1): the tangent's value at f = 0

    def __getitem__(self, rows: slice | Tensor) -> "Anchor":
        return Anchor(self.slope[rows], self.level[rows])

    def to(self, device: torch.device) -> "Anchor":
        return Anchor(sent(self.slope, device), sent(self.level, device))


@dataclass(frozen=True)
class Head:
    """What follows the last block. `features` is everything before the unembedding, such as a final norm.

    If the logits are not a linear layer's output, `features` gives the logits themselves, and `output` is None.
    """

    features: Callable[[Tensor], Tensor]
    output: Linear | None = None  # the unembedding

    @property
    def size(self) -> int:
        return 0 if self.output is None else self.output.weight.numel()

    def logits(self, final: Tensor) -> Tensor:
        return self._logits_from(self.features(final))

    def log_probabilities(self, final: Tensor) -> Tensor:
        return self.logits(final).log_softmax(-1)

    def score(self, final: Tensor, gold: Tensor, foil: Tensor | None) -> Tensor:
        """(n, m): the gold label's logit less the foil's or, without a foil, the gold label's log-probability.

        A logit difference needs only two rows of the unembedding, and not the whole vocabulary's logits.
        """
        features = self.features(final)

        def logit(ids: Tensor) -> Tensor:
            if self.output is None:
                return features.gather(-1, ids[:, None, None].expand(-1, features.shape[1], 1))[..., 0]
            bias = 0 if self.output.bias is None else self.output.bias[ids, None]
            return (features * self.output.rows(ids)[:, None]).sum(-1) + bias

        if foil is None:
            return logit(gold) - _WithSlope.apply(features, self._log_partition)
        return logit(gold) - logit(foil)

    def logits_of(self, features: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        """(tokens, m): each token's logit at its row of `features` (rows, m, features)."""
        if self.output is None:
            return features[rows, :, tokens]
        bias = 0 if self.output.bias is None else self.output.bias[tokens, None]
        if len(tokens) > _FEW_FOR_A_ROW * len(features):
            # Long lists of candidates mostly have the same tokens in every row, so there are few distinct ones.
            distinct, place = tokens.unique(return_inverse=True)
            return (features @ self.output.rows(distinct).T)[rows, :, place] + bias
        return (features[rows] * self.output.rows(tokens)[:, None]).sum(-1) + bias

    def log_partition(self, features: Tensor) -> Tensor:
        """The logsumexp of the logits."""
        if features.requires_grad:
            return _WithSlope.apply(features, self._log_partition)
        if self.output is None or self.output.bias is None or not features.is_cpu:
            return self._logits_from(features).logsumexp(-1)
        tile = max(2048, _CPU_TILE // features.shape[:-1].numel())
        tiles = zip(self.output.weight.split(tile), self.output.bias.split(tile), strict=True)
        return torch.stack([_logsumexp_in_place(linear(features, *tile)) for tile in tiles]).logsumexp(0)

    def likeliest(self, features: Tensor) -> Tensor:
        return self._logits_from(features).argmax(-1)

    def _logits_from(self, features: Tensor) -> Tensor:
        return features if self.output is None else self.output(features)

    @torch.enable_grad()
    def label_gradients(self, final: Tensor, labels: Tensor) -> Tensor:
        """(n, m, d): the gradients of the log-probabilities of labels (n, m), by `final` (n, d)."""
        copies = final[:, None].repeat(1, labels.shape[1], 1).requires_grad_()
        features = self.features(copies)
        if self.output is None:
            by_logit = torch.zeros_like(features).scatter_(-1, labels[..., None], 1)
        else:
            by_logit = self.output.rows(labels)
        return torch.autograd.grad(features, copies, by_logit - self.anchor(final).slope)[0]

    def logit_slopes(self, feature_slopes: Tensor) -> Tensor:
        """The change in the logits for a change in the features: the unembedding without its bias."""
        return feature_slopes if self.output is None else linear(feature_slopes, self.output.weight)

    @torch.no_grad()
    def anchor(self, final: Tensor) -> Anchor:
        features = self.features(final[:, None])
        total, slope = self._log_partition(features)
        return Anchor(slope, total - (features * slope).sum(-1))

    def kl(self, anchor: Anchor, final: Tensor) -> Tensor:
        """KL(p ‖ q), (n, m), for fitting: the gap between the log-partition function and its tangent at p."""
        features = self.features(final)
        return (
            _WithSlope.apply(features, self._log_partition) - (features * anchor.slope).sum(-1) - anchor.level
        )

    def reverse_kl(self, log_p: Tensor, final: Tensor) -> Tensor:
        """KL(q ‖ p), (n, m), for fitting."""

        def with_slope(features: Tensor) -> tuple[Tensor, Tensor]:
            slope = features.clone() if self.output is None else self.output(features)
            kl = torch.cat([_reverse_kl_in_place(*block) for block in in_cache(slope, log_p)])
            return kl, slope if self.output is None else linear(slope, self.output.weight.T)

        return _WithSlope.apply(self.features(final), with_slope)

    def narrowed(self, spanning: Tensor, sample: Tensor, anchor: Anchor) -> tuple["Head", Anchor] | None:
        """A head and anchors that give the same KLs at about r / d of the cost, for inputs in the span of `spanning` (r, d).

        If `features` is only a norm, it maps that span into r + 1 dimensions, and the unembedding can be projected
        onto those. Returns None if that would save little, or if the features of the inputs `sample` lie outside
        them.
        """
        if self.output is None or 2 * len(spanning) > spanning.shape[1]:
            return None
        corners = nn.functional.normalize(torch.cat([spanning, spanning[:1] * 0]), dim=1)
        basis = torch.linalg.qr(self.features(corners).double().T).Q.to(sample)
        features = self.features(sample)
        if ((features @ basis @ basis.T - features).norm(dim=-1) > 1e-5 * features.norm(dim=-1)).any():
            return None
        output = Linear(linear(self.output.weight, basis.T), self.output.bias)
        return Head(lambda final: self.features(final) @ basis, output), Anchor(
            anchor.slope @ basis.to(anchor.slope.device), anchor.level
        )

    def _log_partition(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logsumexp of the logits, and its gradient."""
        if self.output is None or self.output.bias is None:
            return features.logsumexp(-1), features.softmax(-1)
        rows = features.flatten(0, -2)
        tile = max(2048, _CPU_TILE // max(1, len(rows)))
        if tile >= len(self.output.bias) or not rows.is_cpu:
            logits = linear(features, self.output.weight, self.output.bias)
            return logits.logsumexp(-1), linear(logits.softmax(-1), self.output.weight.T)
        # A tile of the vocabulary at a time, with a running maximum as in an online softmax.
        peak = torch.full_like(rows[:, :1], -torch.inf)
        mass, slope = torch.zeros_like(peak), torch.zeros_like(rows)
        for weight, bias in zip(self.output.weight.split(tile), self.output.bias.split(tile), strict=True):
            logits = linear(rows, weight, bias)
            before, peak = peak, torch.maximum(peak, logits.amax(-1, keepdim=True))
            shrink = (before - peak).exp_()
            mass = logits.sub_(peak).exp_().sum(-1, keepdim=True).addcmul_(mass, shrink)
            slope = linear(logits, weight.T).addcmul_(slope, shrink)
        return (peak + mass.log()).view(features.shape[:-1]), (slope / mass).view(features.shape)


def in_cache(table: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Splits a table (n, m, V), and other tensors alike, into as few examples at a time as fit a CPU's cache."""
    size = max(1, _CPU_TILE // table.shape[1:].numel()) if table.is_cpu else max(1, len(table))
    return zip(*(part.split(size) for part in (table, *others)), strict=True)


def _logsumexp_in_place(logits: Tensor) -> Tensor:
    peak = logits.amax(-1, keepdim=True)
    return logits.sub_(peak).exp_().sum(-1).log_().add_(peak[..., 0])


def _reverse_kl_in_place(logits: Tensor, log_p: Tensor) -> Tensor:
    """Gives KL(q ‖ p), and overwrites `logits` with its gradient."""
    log_q = logits.log_softmax(-1)
    q = log_q.exp()
    terms = log_q.sub_(log_p[:, None]).mul_(q)
    kl = terms.sum(-1)
    torch.addcmul(terms, q, kl[..., None], value=-1, out=logits)
    return kl


def in_pieces(function: Callable[[slice, Tensor], Tensor], final: Tensor, pieces: Sequence[slice]) -> Tensor:
    """`function` of some rows of `final` (rows, m, d) at a time, so that only their logits are ever in memory."""
    if len(pieces) == 1:
        return function(pieces[0], final)

    @torch.enable_grad()
    def with_slope(whole: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = [], []
        for rows in pieces:
            part = whole[rows].detach().requires_grad_()
            value = function(rows, part)
            values.append(value.detach())
            slopes.append(torch.autograd.grad(value.sum(), part)[0])
        return torch.cat(values), torch.cat(slopes)

    return _WithSlope.apply(final, with_slope)


class _WithSlope(torch.autograd.Function):
    """Autograd for a `function` that returns its value and its gradient together.

    Only that gradient is saved for the backward pass, and not the logits, which are far larger.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, function: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        value, slope = function(features)
        ctx.save_for_backward(slope)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[..., None] * ctx.saved_tensors[0], None


def linear_head(anatomy: Anatomy) -> Head:
    """For models whose logits are a linear layer's output."""
    output = anatomy.model.get_output_embeddings()
    # Some sizes of OPT have no final norm, and others no projection.
    modules = nn.Sequential(*filter(None, (attrgetter(path)(anatomy.model) for path in anatomy.family.head)))

    def features(final: Tensor) -> Tensor:
        with bypassed(output, lambda entering: entering):
            return modules(final)

    # The weights are centred over the vocabulary. That leaves the softmax as it is, and reduces rounding: Pythia's
    # logits would otherwise all lie near 1,000.
    weight = output.weight - output.weight.mean(0)
    bias = weight.new_zeros(len(weight)) if output.bias is None else output.bias - output.bias.mean()
    return Head(features, Linear(weight, bias))


def whole_model_head(anatomy: Anatomy, skips_blocks: bool = False) -> Head:
    """For any other head: runs the whole model on a dummy token for each row, with the last block's output replaced.

    With `skips_blocks` the blocks are bypassed, since their output is discarded anyway.
    """

    def run(count: int) -> Tensor:
        ids = torch.zeros(count, 1, dtype=torch.long, device=anatomy.model.device)
        return anatomy.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits

    outputs: list[Any] = []
    with anatomy.blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(output)):
        zeros = torch.zeros_like(run(1)[0, 0])

    def logits(final: Tensor) -> Tensor:
        rows = final.reshape(-1, 1, final.shape[-1])
        if not len(rows):
            return zeros + final[..., :1]
        with ExitStack() as stack:
            stack.enter_context(edited(anatomy.blocks[-1], lambda _: rows))
            for block in anatomy.blocks if skips_blocks else ():
                stack.enter_context(bypassed(block, lambda *_, **__: with_hidden(outputs[0], rows)))
            return run(len(rows)).view(*final.shape[:-1], -1)

    return Head(logits)
