"""Keep the activation itself."""

from torch import Tensor

from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.dictionary import SMALLEST_VARIANCE
from cdtrack_runner.engine.masks import Loss
from cdtrack_runner.engine.subject import Chunk, Subject


def loss(subject: Subject, decoder: Decoder) -> Loss:
    activations = subject.activation("calibration", decoder.layer)
    variance = activations.var(0, correction=0).sum().clamp_min(SMALLEST_VARIANCE)

    def error(chunk: Chunk, variants: Tensor) -> Tensor:
        return (variants - activations[chunk.rows, None]).square().sum(-1) / variance

    return subject.once(("reconstruction", decoder.layer), lambda: error)
