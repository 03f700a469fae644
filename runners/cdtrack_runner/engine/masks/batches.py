"""Which examples a step of a fit sees. Batches cycle through a split in its fixed order."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cdtrack_runner.engine.intervention.chunks import Chunk


def batch(chunks: list[Chunk], size: int, step: int) -> Iterator[tuple[Chunk, Tensor]]:
    """The chunks that hold a step's batch, each with weights (n,) that turn a weighted sum into the batch's mean.

    An example outside the batch has the weight 0. A batch larger than the split is the whole split. On plain text,
    a batch wraps around from the split's end to its start.

    A task's split may have any size, and after wrapping around nearly every batch would straddle two chunks. So
    each epoch of a task starts at the first example and ends with a short batch, whose examples weigh as much as
    any others.
    """
    split, count = chunks[0].split, chunks[-1].stop
    size = min(size, count)
    first, length, divisor = step * size % count, size, float(size)
    if split.examples.is_task:
        batches = math.ceil(count / size)
        first = step % batches * size
        length, divisor = min(size, count - first), count / batches
    for chunk in chunks:
        place_in_batch = (chunk.start - first) % count
        if place_in_batch + len(chunk) <= length:
            yield chunk, torch.full((len(chunk),), 1 / divisor, dtype=torch.float64, device=split.device)
        elif place_in_batch < length or chunk.start <= first < chunk.stop:
            inside = (torch.arange(chunk.start, chunk.stop, device=split.device) - first) % count < length
            yield chunk, inside.double() / divisor
