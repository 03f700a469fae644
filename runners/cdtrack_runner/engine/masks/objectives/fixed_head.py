"""Keep what the frozen head reads from the activation through an affine translator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.decoder import Decoder, SparseDecoder
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.activations import BATCH_SIZE, Activations, Chunk
from cdtrack_runner.engine.masks.losses import LayerLoss, Loss, by_layer
from cdtrack_runner.engine.model.head import Anchor, Head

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


def loss(activations: Activations, decoder: Decoder) -> Loss:
    layer = decoder.layer
    translator = activations.once(("translator", layer), lambda: fit_translator(activations, layer))
    # Each decoder gets a table of its own. That pays only for a large head, if memory is not short, and on a CPU:
    # a GPU would wait for the many small operations. With the error kept, the activations span more than the dictionary.
    pays = (
        activations.head.size >= _LARGE_HEAD
        and activations.keeps_recordings
        and activations.device.type == "cpu"
    )
    if pays and decoder.true is None and not isinstance(decoder, SparseDecoder):
        spanning = torch.cat([decoder.matrix @ translator.weight, translator(decoder.offset[None])])
        sample = translator(decoder.decode(decoder.codes_at("calibration", slice(_SAMPLE))))
        if narrowed := activations.head.narrowed(spanning, sample, activations.anchor("calibration")):
            head, anchor = narrowed
            return _through(activations, translator, head, anchor.__getitem__)
    # Now, since the fit may run in lower precision.
    activations.anchors("calibration")
    return _ThroughWholeHead(activations, layer, translator)


def _through(
    activations: Activations,
    translate: Callable[[Tensor], Tensor],
    head: Head,
    anchor: Callable[[slice], Anchor],
) -> Loss:
    # Rounded, the narrowed head and the whole one would differ, and a mask would depend on the worker's memory.
    @kernels.precision("float32")
    def kl(chunk: Chunk, variants: Tensor) -> Tensor:
        final = translate(activations.where_measured(chunk, variants))
        return activations.loss(chunk, lambda rows, part: head.kl(anchor(rows), part), final)

    return kl


@dataclass(frozen=True, eq=False)
class _ThroughWholeHead(LayerLoss):
    translator: Translator

    @classmethod
    def joined(cls, losses: Sequence[Self]) -> Loss:
        activations, translators = losses[0].activations, {one.layer: one.translator for one in losses}

        def translate(variants: Tensor) -> Tensor:
            return torch.cat(
                [translators[layer](part) for layer, part in by_layer(losses, variants).items()], 1
            )

        return _through(activations, translate, activations.head, activations.anchors("calibration"))


def fit_translator(activations: Activations, layer: int) -> Translator:
    whole = Chunk("train", 0, activations.size("train"))
    x, x_mean, x_scale = _standardised(
        activations.where_measured(whole, activations.activation("train", layer))
    )
    y, y_mean, y_scale = _standardised(activations.final("train"))
    count, width = x.shape
    gram = x.double().T @ x.double()
    ridge = (_RIDGE * gram.trace() / width).clamp_min(1e-12)
    start = torch.linalg.solve(gram + ridge * torch.eye(width).to(gram), x.double().T @ y.double()).to(x)

    update = torch.zeros_like(start, requires_grad=True)
    bias = torch.zeros_like(y_mean, requires_grad=True)
    optimizer = torch.optim.Adam([update, bias], lr=_RATE)
    anchor, size = activations.anchors("train"), min(BATCH_SIZE, count)
    for step in range(_STEPS):
        activations.progress(f"fitting layer {layer}'s translator", step, _STEPS)
        rows = torch.arange(step * size, (step + 1) * size, device=x.device) % count
        final = (x[rows] @ (start + update / width**0.5) + bias) * y_scale + y_mean
        optimizer.zero_grad()
        activations.head.kl(anchor(rows), final[:, None]).mean().backward()
        optimizer.step()

    weight = require_finite((start + update.detach() / width**0.5) * (y_scale / x_scale), "the translator")
    return Translator(weight, bias.detach() * y_scale + y_mean - x_mean @ weight)


def _standardised(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centred, with an overall standard deviation of 1; then the mean and the scale."""
    mean = values.mean(0)
    scale = (values - mean).square().mean().sqrt()
    # A constant activation is left with its rounding errors, which must not be blown up.
    scale = torch.where(scale > 1e-6 * mean.square().mean().sqrt(), scale, 1)
    return (values - mean) / scale, mean, scale
