"""From the last block's output to the distribution over the vocabulary, and divergences between two of those."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.families import Anatomy
from cdtrack_runner.engine.taps import bypassed, edited

# Logits are made this many at a time on a CPU, so that they stay in its cache.
_CPU_TILE = 2**19


@dataclass(frozen=True)
class Anchor:
    """All that KL(p ‖ q) needs of p. It has d numbers for each example, where p itself has V."""

    slope: Tensor  # (n, 1, features): p's mean row of the unembedding
    level: Tensor  # (n, 1)

    def __getitem__(self, rows: slice | Tensor) -> "Anchor":
        return Anchor(self.slope[rows], self.level[rows])


@dataclass(frozen=True)
class Head:
    features: Callable[[Tensor], Tensor]
    weight: Tensor | None = None  # (V, features); None if the features are the logits
    bias: Tensor | None = None

    def logits(self, final: Tensor) -> Tensor:
        features = self.features(final)
        return features if self.weight is None else nn.functional.linear(features, self.weight, self.bias)

    def log_probabilities(self, final: Tensor) -> Tensor:
        """In float64: a KL is a small difference of such numbers."""
        return self.logits(final).log_softmax(-1, dtype=torch.float64)

    @torch.no_grad()
    def anchor(self, final: Tensor) -> Anchor:
        features = self.features(final[:, None])
        total, slope = self.log_partition(features)
        return Anchor(slope, total - (features * slope).sum(-1))

    def kl(self, anchor: Anchor, final: Tensor) -> Tensor:
        """KL(p ‖ q), (n, m), for fitting: the gap between the log-partition function and its tangent at p."""
        features = self.features(final)
        return _LogPartition.apply(features, self) - (features * anchor.slope).sum(-1) - anchor.level

    def reverse_kl(self, untouched: Tensor, final: Tensor) -> Tensor:
        """KL(q ‖ p), (n, m), for fitting."""
        log_q = self.logits(final).log_softmax(-1)
        return (log_q.exp() * (log_q - self.logits(untouched[:, None]).log_softmax(-1))).sum(-1)

    def log_partition(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The logsumexp of the logits, and its gradient."""
        if self.weight is None or self.bias is None:
            return features.logsumexp(-1), features.softmax(-1)
        rows = features.flatten(0, -2)
        tile = max(1024, _CPU_TILE // len(rows)) if rows.is_cpu else len(self.weight)
        peaks, masses, slopes = [], [], []
        for weight, bias in zip(self.weight.split(tile), self.bias.split(tile), strict=True):
            logits = torch.addmm(bias, rows, weight.T)
            peaks.append(logits.amax(-1, keepdim=True))
            masses.append(logits.sub_(peaks[-1]).exp_().sum(-1, keepdim=True))
            slopes.append(logits @ weight)
        peak = torch.stack(peaks).amax(0)
        scales = (torch.stack(peaks) - peak).exp()
        mass = (torch.stack(masses) * scales).sum(0)
        slope = (torch.stack(slopes) * scales).sum(0) / mass
        return (peak + mass.log()).view(features.shape[:-1]), slope.view(features.shape)


class _LogPartition(torch.autograd.Function):
    """Takes the gradient while the logits are at hand, so that none are kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, head: Head) -> Tensor:
        total, slope = head.log_partition(features)
        ctx.save_for_backward(slope)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[..., None] * ctx.saved_tensors[0], None


def linear_head(anatomy: Anatomy) -> Head:
    """For models whose logits are a linear layer's output."""
    output = anatomy.model.get_output_embeddings()
    modules = nn.Sequential(*map(anatomy.model.get_submodule, anatomy.family.head))

    def features(final: Tensor) -> Tensor:
        with bypassed(output, lambda entering: entering):
            return modules(final)

    # Softmax ignores what all logits share, but rounding does not: Pythia's sit near 1,000.
    weight = output.weight - output.weight.mean(0)
    bias = weight.new_zeros(len(weight)) if output.bias is None else output.bias - output.bias.mean()
    return Head(features, weight, bias)


def whole_model_head(anatomy: Anatomy) -> Head:
    """For any other head: run the model on one token each, and replace the last block's output."""

    def logits(final: Tensor) -> Tensor:
        rows = final.reshape(-1, 1, final.shape[-1])
        ids = torch.zeros(len(rows), 1, dtype=torch.long, device=final.device)
        with edited(anatomy.blocks[-1], lambda _: rows):
            output = anatomy.model(input_ids=ids, attention_mask=torch.ones_like(ids))
        return output.logits.view(*final.shape[:-1], -1)

    return Head(logits)
