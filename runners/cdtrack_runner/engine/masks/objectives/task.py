"""Keep the task's logit difference, through the rest of the network."""

from torch import Tensor, nn

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.masks.losses import Loss, ThroughNetwork


def _huber(activations: Activations, chunk: Chunk, final: Tensor) -> Tensor:
    margin, clean = (
        activations.margin(chunk, final),
        activations.clean_margin("calibration")[chunk.rows, None],
    )
    return nn.functional.huber_loss(margin, clean.expand_as(margin), reduction="none", delta=1.0)


def loss(activations: Activations, decoder: Decoder) -> Loss:
    if not activations.examples["calibration"].is_task:
        raise EngineError("The objective 'task' needs a task, and this is plain text.")
    # Now, since the fit may run in lower precision.
    activations.clean_margin("calibration")
    return ThroughNetwork(activations, decoder.layer, _huber)
