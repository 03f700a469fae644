"""The log-probabilities of whole sentences, from a causal model's own forward pass."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

# Every token gets a row of logits, as wide as the vocabulary.
_TOKENS_AT_ONCE = 256


@torch.no_grad()
def log_probabilities(model: Any, sentences: Sequence[Sequence[int]]) -> list[list[float]]:
    """For each sentence, those of its tokens after the first. Sentences of one length run together, without padding."""
    by_length = defaultdict(list)
    scored: dict[tuple[int, ...], list[float]] = {}
    for sentence in dict.fromkeys(map(tuple, sentences)):
        by_length[len(sentence)].append(sentence)
    for length, alike in by_length.items():
        batches = torch.tensor(alike, device=model.device).split(max(1, _TOKENS_AT_ONCE // length))
        of_tokens = [
            model(input_ids=ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
            for ids in batches
        ]
        scored |= dict(zip(alike, torch.cat(of_tokens).tolist(), strict=True))
    return [scored[tuple(sentence)] for sentence in sentences]
