"""Keep the model's prediction to second order: ½ δᵀGδ in place of the KL, so that no step runs the model.

δ is the change of the activation. G is the mean of g gᵀ, where g is the gradient by the activation of the
log-probability of a label drawn from the clean prediction p. Where a site's effect is large the approximation
fails, and `refining` mends the mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine import gradients, tables
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.masks import refining
from cdtrack_runner.engine.masks.losses import Loss, SiteLoss, by_site, differences
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject
from cdtrack_runner.engine.tables import sent

# The number of labels that are drawn at each measured position. At all positions it is smaller, since each label's
# gradients take as much space as the activations.
_LABELS, _LABELS_AT_ALL = 16, 4
_NOISE_WINDOWS = 2**20

refine = refining.refine


@dataclass(frozen=True, eq=False)
class _Quadratic(SiteLoss):
    gradients: Tensor  # (changed rows, labels, d)

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        of_site = {loss.site: loss.gradients for loss in losses}

        def quadratic(variants: Tensor, chunk: Chunk) -> Tensor:
            deltas = by_site(losses, differences(losses, variants, chunk))
            slopes = [
                delta @ sent(of_site[site][chunk.changed_rows], delta.device).mT
                for site, delta in deltas.items()
            ]
            # Labels at different positions are independent, so on average the square of a sum has no cross terms.
            by_example = chunk.split.changed.sums(chunk.indices, torch.cat(slopes, 1))
            return by_example.square().mean(-1) * (chunk.split.measured.share_of_a_row / 2)

        return quadratic


def loss(subject: Subject, decoder: Decoder) -> Loss:
    of_site = subject.once("fisher", lambda: _label_gradients(subject))
    return _Quadratic(subject, decoder.site, require_finite(of_site[decoder.site], "the labels' gradients"))


def _label_gradients(subject: Subject) -> dict[Site, Tensor]:
    """g at each of the subject's sites, for each label that is drawn on calibration."""
    head, split, device = subject.head, subject.splits["calibration"], subject.device
    final, count = subject.clean.final("calibration"), _LABELS_AT_ALL if subject.all_positions else _LABELS
    # Labels are sampled by the Gumbel-max trick, since rounding changes an arg max far more rarely than it changes
    # a lookup in cumulative probabilities. Each draw takes its noise from a random window of one long sequence that
    # is made on the CPU, so the labels depend neither on the chunks nor on the device.
    generator, vocabulary = torch.Generator().manual_seed(0), head.logits(final[:1].to(device)).shape[-1]
    exponential = torch.empty(_NOISE_WINDOWS + vocabulary, dtype=torch.float64).exponential_(
        generator=generator
    )
    noise = exponential.log().neg().to(device, final.dtype).unfold(0, vocabulary, 1)
    all_windows = torch.randint(_NOISE_WINDOWS, (len(final), count), generator=generator).to(device)

    def by_final(clean: Tensor, windows: Tensor) -> Tensor:
        logits = head.logits(clean)
        labels = torch.stack([noise[window].add_(logits).argmax(-1) for window in windows.unbind(1)], 1)
        return head.label_gradients(clean, labels)

    def of_chunk(chunk: Chunk) -> list[Tensor]:
        subject.progress("estimating the Fisher matrices", chunk.start, len(split))
        clean, windows = subject.clean.final_of(chunk), all_windows[chunk.measured_rows]
        pieces = tables.pieces(
            len(windows), max(1, subject.chunker.limits.logits // (1 if head.output else count))
        )
        return gradients.at_sites(
            subject, chunk, torch.cat([by_final(clean[rows], windows[rows]) for rows in pieces])
        )

    of_sites = split.concatenate(map(of_chunk, subject.chunker.chunks(split)))
    return dict(zip(sorted(subject.sites), of_sites, strict=True))
