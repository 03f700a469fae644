"""The tokens that a concept promotes and suppresses directly, with the later blocks left out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.subject import Subject

TOKENS = 8
# The step of the finite difference along an atom, as a share of the length of the last block's output. It is small
# enough for the head to be linear over it, and far above rounding.
_STEP = 0.01
_CONCEPTS_AT_ONCE = 256


class Tokens(NamedTuple):
    """A concept's tokens, each with the change in its logit for one unit of the code, less the mean change of all logits."""

    promoted: list[str]
    promoted_logits: list[float]
    suppressed: list[str]
    suppressed_logits: list[float]


@torch.no_grad()
def tokens(subject: Subject, atoms: Tensor, texts: Sequence[str]) -> list[Tokens]:
    """Each atom's tokens, from the head's derivative along the atom, taken at the last block's mean output on train.

    `texts` has each token's text. A model may have more ids than the tokenizer has texts, and those ids are left
    out.
    """
    head, mean = subject.head, subject.clean.final("train").mean(0)
    of_concepts: list[Tokens] = []
    for concepts in tables.pieces(len(atoms), _CONCEPTS_AT_ONCE) if len(atoms) else ():
        subject.progress("reading concepts' tokens", concepts.start, len(atoms))
        part = atoms[concepts].to(mean)
        step = _STEP * mean.norm().clamp_min(1e-6) / part.norm(dim=1, keepdim=True).clamp_min(1e-12)
        slopes = (head.features(mean + step * part) - head.features(mean - step * part)) / (2 * step)
        logits = require_finite(head.logit_slopes(slopes)[:, : len(texts)], "the concepts' logits")
        logits -= logits.mean(1, keepdim=True)
        up, down = (logits.topk(min(TOKENS, logits.shape[1]), largest=end) for end in (True, False))
        promoted, suppressed = (
            [[texts[token] for token in ids] for ids in end.indices.tolist()] for end in (up, down)
        )
        of_concepts += map(Tokens, promoted, up.values.tolist(), suppressed, down.values.tolist())
    return of_concepts
