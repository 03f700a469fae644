"""Keep the model's prediction, through the rest of the network."""

from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.masks.losses import Loss, ThroughNetwork


def _kl(activations: Activations, chunk: Chunk, final: Tensor) -> Tensor:
    anchor = activations.anchors("calibration")
    return activations.loss(chunk, lambda rows, part: activations.head.kl(anchor(rows), part), final)


def loss(activations: Activations, decoder: Decoder) -> Loss:
    # Now, since the fit may run in lower precision.
    activations.anchors("calibration")
    return ThroughNetwork(activations, decoder.layer, _kl)
