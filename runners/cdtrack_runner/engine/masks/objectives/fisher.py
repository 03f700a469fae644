"""Keep the model's prediction to second order: ½ δᵀGδ in place of the KL, so that no step runs the model.

G is the mean of g gᵀ, where g is the gradient by the activation of the log-probability of a label drawn from p.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention import gradients
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.masks.losses import LayerLoss, Loss, by_layer, residuals

# Labels for each measured position. At all positions, each one takes a table as large as the activations'.
_LABELS, _LABELS_AT_ALL = 16, 4
_NOISE_WINDOWS = 2**20


@dataclass(frozen=True, eq=False)
class _Quadratic(LayerLoss):
    gradients: Tensor  # (changed positions, labels, d)

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        activations, of_layer = losses[0].activations, {loss.layer: loss.gradients for loss in losses}
        scale = activations.measured["calibration"].share_of_a_row / 2

        def quadratic(chunk: Chunk, variants: Tensor) -> Tensor:
            rows = activations.changed_rows(chunk)
            parts = by_layer(losses, residuals(losses, chunk, variants)).items()
            along = torch.cat([part @ of_layer[layer][rows].to(part.device).mT for layer, part in parts], 1)
            return activations.changed["calibration"].sums(chunk.rows, along).square().mean(-1) * scale

        return quadratic


def loss(activations: Activations, decoder: Decoder) -> Loss:
    found = activations.once("fisher", lambda: _label_gradients(activations))
    return _Quadratic(
        activations, decoder.layer, require_finite(found[decoder.layer], "the labels' gradients")
    )


def _label_gradients(activations: Activations) -> dict[int, Tensor]:
    """Labels at different positions are independent, so the square of their summed gradient holds no cross terms on average."""
    head, final = activations.head, activations.final("calibration")
    count = _LABELS_AT_ALL if activations.all_positions else _LABELS
    # Gumbel noise picks each label, since rounding moves an arg max far more rarely than a place in a cumulative sum.
    # Each draw reads its own window of one sequence, so that it does not depend on the chunks or on the device.
    generator, vocabulary = (
        torch.Generator().manual_seed(0),
        head.logits(final[:1].to(activations.device)).shape[-1],
    )
    exponential = torch.empty(_NOISE_WINDOWS + vocabulary, dtype=torch.float64).exponential_(
        generator=generator
    )
    noise = exponential.log().neg().to(activations.device, final.dtype).unfold(0, vocabulary, 1)
    windows = torch.randint(_NOISE_WINDOWS, (len(final), count), generator=generator).to(activations.device)

    def by_final(untouched: Tensor, own: Tensor) -> Tensor:
        logits = head.logits(untouched)
        labels = torch.stack([noise[window].add_(logits).argmax(-1) for window in own.unbind(1)], 1)
        return head.label_gradients(untouched, labels)

    def of(chunk: Chunk) -> list[Tensor]:
        activations.progress("estimating the Fisher matrices", chunk.start, activations.size("calibration"))
        untouched, own = activations.final_of(chunk), windows[activations.measured_rows(chunk)]
        pieces = tables.pieces(len(own), max(1, activations.limits.logits // (1 if head.output else count)))
        return gradients.at_sites(
            activations, chunk, torch.cat([by_final(untouched[rows], own[rows]) for rows in pieces])
        )

    found = activations.joined("calibration", map(of, activations.chunks("calibration")))
    return dict(zip(sorted(activations.layers), found, strict=True))
