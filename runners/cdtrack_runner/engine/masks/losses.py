"""What a mask is fitted to."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine.intervention.activations import Activations, Chunk

# From a chunk of the calibration split and variants of its activations (changed positions, m, d) to its examples' losses (n, m).
Loss = Callable[[Chunk, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class LayerLoss(ABC):
    """Losses of one such class share a pass, whatever their layers, so that a step's operations hardly grow with its masks."""

    activations: Activations
    layer: int

    @classmethod
    @abstractmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        """For variants that lie side by side, one for each of these. Their layers never fall."""

    def __call__(self, chunk: Chunk, variants: Tensor) -> Tensor:
        return self.joined([self] * variants.shape[1])(chunk, variants)


def by_layer(losses: Sequence[LayerLoss], variants: Tensor) -> dict[int, Tensor]:
    counts = Counter(loss.layer for loss in losses)
    return dict(zip(counts, variants.split(list(counts.values()), 1), strict=True))


def residuals(losses: Sequence[LayerLoss], chunk: Chunk, variants: Tensor) -> Tensor:
    """â - a"""
    layers = [loss.layer for loss in losses]
    true = {layer: losses[0].activations.activation_of(chunk, layer) for layer in set(layers)}
    return variants - torch.stack([true[layer] for layer in layers], 1)


@dataclass(frozen=True, eq=False)
class ThroughNetwork(LayerLoss):
    """A loss of the last block's output."""

    of_final: Callable[[Activations, Chunk, Tensor], Tensor]

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        activations, kinds = losses[0].activations, list(dict.fromkeys(loss.of_final for loss in losses))
        own = [kinds.index(loss.of_final) for loss in losses]
        order = torch.tensor(own).argsort(stable=True).to(activations.device)
        back, counts = order.argsort(), [own.count(place) for place in range(len(kinds))]

        def loss(chunk: Chunk, variants: Tensor) -> Tensor:
            final = activations.resume_together(chunk, by_layer(losses, variants))
            if len(kinds) == 1:
                return kinds[0](activations, chunk, final)
            parts = zip(kinds, final.index_select(1, order).split(counts, 1), strict=True)
            return torch.cat([kind(activations, chunk, part) for kind, part in parts], 1).index_select(
                1, back
            )

        return loss
