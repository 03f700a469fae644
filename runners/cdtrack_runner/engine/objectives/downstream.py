"""Keep the model's prediction, through the rest of the network."""

from dataclasses import dataclass

from torch import Tensor

from cdtrack_runner.engine.cells import Decoder
from cdtrack_runner.engine.masks import Loss
from cdtrack_runner.engine.subject import Chunk, Subject


@dataclass(frozen=True)
class _Downstream:
    subject: Subject
    layer: int

    def __call__(self, chunk: Chunk, variants: Tensor) -> Tensor:
        anchor = self.subject.anchor("calibration")[chunk.rows]
        return self.subject.head.kl(anchor, self.subject.resume(chunk, self.layer, variants))


def loss(subject: Subject, decoder: Decoder) -> Loss:
    # Now, since the fit may run in lower precision.
    subject.anchor("calibration")
    return _Downstream(subject, decoder.layer)
