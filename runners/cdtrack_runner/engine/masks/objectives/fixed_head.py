"""Keep the model's prediction as a tuned lens reads it, without running the later blocks.

An affine **translator** maps the site's activation to an estimate of the last block's output, and the model's own
head turns that into a prediction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels, metrics
from cdtrack_runner.engine.decoder import Decoder, SparseDecoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.chunks import BATCH_SIZE, Chunk
from cdtrack_runner.engine.masks.losses import Loss, SiteLoss, by_site
from cdtrack_runner.engine.model.head import Anchor, Head
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

_RIDGE = 0.1
_STEPS = 128
_RATE = 0.001
_LARGE_HEAD = 2**20
_SAMPLE = 4096


@dataclass(frozen=True)
class Translator:
    weight: Tensor  # (d, d)
    bias: Tensor  # (d,)

    def __call__(self, activations: Tensor) -> Tensor:
        return activations @ self.weight + self.bias


def loss(subject: Subject, decoder: Decoder) -> Loss:
    site = decoder.site
    translator = subject.once(("translator", site), lambda: fit_translator(subject, site))
    if _can_narrow_head(subject, decoder):
        spanning = torch.cat([decoder.matrix @ translator.weight, translator(decoder.offset[None])])
        sample = translator(decoder.decode(decoder.codes_at("calibration", slice(_SAMPLE))))
        if narrowed := subject.head.narrowed(spanning, sample, metrics.anchor_table(subject, "calibration")):
            head, anchors = narrowed
            return _kl_through(subject, translator, head, anchors.__getitem__)
    return _ThroughWholeHead(subject, site, translator, metrics.anchors(subject, "calibration"))


def _can_narrow_head(subject: Subject, decoder: Decoder) -> bool:
    """Whether to give this decoder a smaller head, for just the subspace that its atoms span (see `Head.narrowed`).

    That saves time only if the head is large, memory is not short, and the device is a CPU: a GPU would be slowed
    by the many small operations. It cannot be used with the error kept or under a task's ablation, where the
    activations leave that subspace.
    """
    pays = subject.head.size >= _LARGE_HEAD and subject.keeps_recordings and subject.device.type == "cpu"
    return pays and decoder.is_plain and not isinstance(decoder, SparseDecoder)


def _kl_through(
    subject: Subject, translate: Callable[[Tensor], Tensor], head: Head, anchor_at: Callable[[slice], Anchor]
) -> Loss:
    # Always in float32. In a lower precision the narrowed and the whole head would round differently, and which of
    # them is used depends on the worker's memory.
    @kernels.precision("float32")
    def kl(variants: Tensor, chunk: Chunk) -> Tensor:
        final = chunk.at_measured(translate(variants), subject.clean.final_of(chunk))
        return metrics.mean_over_positions(
            subject, lambda rows, part: head.kl(anchor_at(rows), part), final, chunk
        )

    return kl


@dataclass(frozen=True, eq=False)
class _ThroughWholeHead(SiteLoss):
    translator: Translator
    anchor_at: Callable[[slice], Anchor]

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        subject, translators = losses[0].subject, {loss.site: loss.translator for loss in losses}

        def translate(variants: Tensor) -> Tensor:
            return torch.cat([translators[site](part) for site, part in by_site(losses, variants).items()], 1)

        return _kl_through(subject, translate, subject.head, losses[0].anchor_at)


def fit_translator(subject: Subject, site: Site) -> Translator:
    """On train: ridge regression from the site to the last block's output, and then Adam on the KL."""
    _, changed_rows, measured_rows = subject.splits["train"].both
    x, x_mean, x_scale = _standardised(subject.clean.at(site, "train")[changed_rows])
    y, y_mean, y_scale = _standardised(subject.clean.final("train")[measured_rows])
    count, width = x.shape
    gram = x.double().T @ x.double()
    ridge = (_RIDGE * gram.trace() / width).clamp_min(1e-12)
    start = torch.linalg.solve(gram + ridge * torch.eye(width).to(gram), x.double().T @ y.double()).to(x)

    update = torch.zeros_like(start, requires_grad=True)
    bias = torch.zeros_like(y_mean, requires_grad=True)
    optimizer = torch.optim.Adam([update, bias], lr=_RATE)
    anchor_at, size = metrics.anchors(subject, "train"), min(BATCH_SIZE, count)
    for step in range(_STEPS):
        subject.progress(f"fitting layer {site.layer}'s translator", step, _STEPS)
        rows = torch.arange(step * size, (step + 1) * size, device=x.device) % count
        final = (x[rows] @ (start + update / width**0.5) + bias) * y_scale + y_mean
        optimizer.zero_grad()
        subject.head.kl(anchor_at(measured_rows[rows]), final[:, None]).mean().backward()
        optimizer.step()

    weight = require_finite((start + update.detach() / width**0.5) * (y_scale / x_scale), "the translator")
    return Translator(weight, bias.detach() * y_scale + y_mean - x_mean @ weight)


def _standardised(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values centred and scaled to an overall standard deviation of 1, with that mean and scale."""
    mean = values.mean(0)
    scale = (values - mean).square().mean().sqrt()
    # A constant activation is left with its rounding errors, which must not be blown up.
    scale = torch.where(scale > 1e-6 * mean.square().mean().sqrt(), scale, 1)
    return (values - mean) / scale, mean, scale
