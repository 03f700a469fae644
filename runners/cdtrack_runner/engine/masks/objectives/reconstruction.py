"""Keep the activation itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.masks.losses import Loss, SiteLoss, differences
from cdtrack_runner.engine.subject import Subject

_SMALLEST_VARIANCE = 1e-12


@dataclass(frozen=True, eq=False)
class _SquaredError(SiteLoss):
    """The squared distance from the clean activation, as a share of the site's total variance on calibration."""

    variance: Tensor

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        variances = torch.stack([loss.variance for loss in losses]).to(losses[0].subject.device)

        def error(variants: Tensor, chunk: Chunk) -> Tensor:
            squares = differences(losses, variants, chunk).square().sum(-1)
            return chunk.split.changed.shares(chunk.indices, squares / variances)

        return error


def loss(subject: Subject, decoder: Decoder) -> Loss:
    def variance() -> Tensor:
        activations = subject.clean.at(decoder.site, "calibration")
        return activations.var(0, correction=0).sum().clamp_min(_SMALLEST_VARIANCE)

    return _SquaredError(subject, decoder.site, subject.once(("variance", decoder.site), variance))
