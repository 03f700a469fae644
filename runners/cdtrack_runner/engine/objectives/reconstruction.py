"""Keep the activation itself."""

from cdtrack_runner.engine.dictionary import SMALLEST_VARIANCE
from cdtrack_runner.engine.masks import Loss
from cdtrack_runner.engine.subject import Subject


def loss(subject: Subject, layer: int) -> Loss:
    activations = subject.activation("calibration", layer)
    variance = activations.var(0, correction=0).sum().clamp_min(SMALLEST_VARIANCE)
    return lambda chunk, variants: (variants - activations[chunk.rows, None]).square().sum(-1) / variance
