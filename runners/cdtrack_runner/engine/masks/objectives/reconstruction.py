"""Keep the activation itself."""

from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.masks.fitting import Loss

_SMALLEST_VARIANCE = 1e-12


def loss(activations: Activations, decoder: Decoder) -> Loss:
    values, rows = activations.activation("calibration", decoder.layer), activations.changed["calibration"]
    variance = values.var(0, correction=0).sum().clamp_min(_SMALLEST_VARIANCE)

    def error(chunk: Chunk, variants: Tensor) -> Tensor:
        true = values[rows.of(chunk.rows), None].to(variants.device)
        return rows.shares(chunk.rows, (variants - true).square().sum(-1) / variance)

    return activations.once(("reconstruction", decoder.layer), lambda: error)
