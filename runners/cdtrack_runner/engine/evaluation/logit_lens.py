"""The tokens that a concept promotes and suppresses directly, with the later blocks left out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.activations import Activations

TOKENS = 8
# Of the last block's output, by length: small enough to be linear, and far above rounding.
_STEP = 0.01
_CONCEPTS_AT_ONCE = 256


class Tokens(NamedTuple):
    """Each with the change in its logit for one unit of the code, less the mean change of all logits."""

    promoted: list[str]
    promoted_logits: list[float]
    suppressed: list[str]
    suppressed_logits: list[float]


@torch.no_grad()
def tokens(activations: Activations, atoms: Tensor, texts: Sequence[str]) -> list[Tokens]:
    """By the head's slope at the mean train output of the last block. A model may have more ids than there are `texts`."""
    head, mean = activations.head, activations.final("train").mean(0)
    found: list[Tokens] = []
    for some in tables.pieces(len(atoms), _CONCEPTS_AT_ONCE) if len(atoms) else ():
        activations.progress("reading concepts' tokens", some.start, len(atoms))
        part = atoms[some].to(mean)
        step = _STEP * mean.norm().clamp_min(1e-6) / part.norm(dim=1, keepdim=True).clamp_min(1e-12)
        slopes = (head.features(mean + step * part) - head.features(mean - step * part)) / (2 * step)
        logits = require_finite(head.logit_slopes(slopes)[:, : len(texts)], "the concepts' logits")
        logits -= logits.mean(1, keepdim=True)
        up, down = (logits.topk(min(TOKENS, logits.shape[1]), largest=end) for end in (True, False))
        promoted, suppressed = (
            [[texts[one] for one in ids] for ids in end.indices.tolist()] for end in (up, down)
        )
        found += map(Tokens, promoted, up.values.tolist(), suppressed, down.values.tolist())
    return found
