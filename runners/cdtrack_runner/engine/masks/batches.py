"""Batches in a split's fixed order, cyclically, as weights over the chunks that hold them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cdtrack_runner.engine.intervention.activations import Activations, Chunk


def batch(
    activations: Activations, chunks: list[Chunk], size: int, step: int
) -> Iterator[tuple[Chunk, Tensor]]:
    """Chunks, each with weights (n,) that make a weighted sum the batch's mean.

    A batch larger than the split is the whole split. On plain text a batch runs over the split's end into its start.
    A task's split has any size, and then nearly every batch would cost two chunks: so there each pass starts anew, and
    its short last batch weighs as much for each example as the others.
    """
    count = chunks[-1].stop
    size = min(size, count)
    first, length, total = step * size % count, size, float(size)
    if activations.examples[chunks[0].split].is_task:
        batches = math.ceil(count / size)
        first = step % batches * size
        length, total = min(size, count - first), count / batches
    for chunk in chunks:
        if (chunk.start - first) % count + len(chunk) <= length:
            yield chunk, torch.full((len(chunk),), 1 / total, dtype=torch.float64, device=activations.device)
        elif (chunk.start - first) % count < length or chunk.start <= first < chunk.stop:
            inside = (
                torch.arange(chunk.start, chunk.stop, device=activations.device) - first
            ) % count < length
            yield chunk, inside.double() / total
