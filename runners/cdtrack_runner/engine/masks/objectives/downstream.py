"""Keep the model's prediction, through the rest of the network."""

from dataclasses import dataclass

from torch import Tensor

from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.masks.fitting import Loss


@dataclass(frozen=True)
class _Downstream:
    activations: Activations
    layer: int

    def __call__(self, chunk: Chunk, variants: Tensor) -> Tensor:
        anchor = self.activations.anchor("calibration")[chunk.rows]
        return self.activations.head.kl(anchor, self.activations.resume(chunk, self.layer, variants))


def loss(activations: Activations, decoder: Decoder) -> Loss:
    # Now, since the fit may run in lower precision.
    activations.anchor("calibration")
    return _Downstream(activations, decoder.layer)
