"""Batches in a split's fixed order, cyclically, as weights over the chunks that hold them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cdtrack_runner.engine.intervention.activations import Activations, Chunk


def batch(
    activations: Activations, chunks: list[Chunk], size: int, step: int
) -> Iterator[tuple[Chunk, Tensor]]:
    """Chunks, each with weights (n,) that make a weighted sum the batch's mean.

    A batch larger than the split is the whole split.
    """
    count = chunks[-1].stop
    size = min(size, count)
    first = step * size % count
    for chunk in chunks:
        if (chunk.start - first) % count < size or chunk.start <= first < chunk.stop:
            inside = (torch.arange(chunk.start, chunk.stop, device=activations.device) - first) % count < size
            yield chunk, inside.double() / size
