"""Keep the model's prediction, through the rest of the network."""

from torch import Tensor

from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.masks import Loss
from cdtrack_runner.engine.subject import Chunk, Subject


def loss(subject: Subject, decoder: Decoder) -> Loss:
    anchor, layer = subject.anchor("calibration"), decoder.layer

    def kl(chunk: Chunk, variants: Tensor) -> Tensor:
        return subject.head.kl(anchor[chunk.rows], subject.resume(chunk, layer, variants))

    return subject.once(("downstream", layer), lambda: kl)
