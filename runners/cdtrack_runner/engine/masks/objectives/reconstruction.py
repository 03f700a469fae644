"""Keep the activation itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.masks.losses import LayerLoss, Loss, residuals

_SMALLEST_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False)
class _Error(LayerLoss):
    variance: Tensor

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        activations = losses[0].activations
        variances = torch.stack([loss.variance for loss in losses]).to(activations.device)

        def error(chunk: Chunk, variants: Tensor) -> Tensor:
            squares = residuals(losses, chunk, variants).square().sum(-1)
            return activations.changed["calibration"].shares(chunk.rows, squares / variances)

        return error


def loss(activations: Activations, decoder: Decoder) -> Loss:
    def variance() -> Tensor:
        values = activations.activation("calibration", decoder.layer)
        return values.var(0, correction=0).sum().clamp_min(_SMALLEST_VARIANCE)

    return _Error(activations, decoder.layer, activations.once(("variance", decoder.layer), variance))
