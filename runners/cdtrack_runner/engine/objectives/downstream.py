"""Keep the model's prediction, through the rest of the network."""

from cdtrack_runner.engine.masks import Loss
from cdtrack_runner.engine.subject import Subject


def loss(subject: Subject, layer: int) -> Loss:
    anchor = subject.anchor("calibration")
    return lambda chunk, variants: subject.head.kl(anchor[chunk.rows], subject.resume(chunk, layer, variants))
