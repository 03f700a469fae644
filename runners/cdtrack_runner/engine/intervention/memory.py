"""How much to compute at once, and how much to keep, within a number of bytes."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from cdtrack_runner.engine.model.placement import bytes_of_copies, bytes_on_first_device

# The bytes that are set aside: on a CPU for Python and its libraries, and on a GPU for the CUDA context and workspaces.
_RUNTIME = 2**30
# Examples x variants in one pass, on a GPU and on a CPU. More are no faster.
_MOST_ROWS, _MOST_CPU_ROWS = 4096, 512
# At all positions, a pass has at most this many tokens for each of those rows.
_MOST_TOKENS_PER_ROW = 8
# On a CPU, a pass is no faster once its residual stream has this many numbers.
_MOST_CPU_NUMBERS = 3 * 2**17
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True)
class Limits:
    examples: int  # the most examples in one pass over all their tokens
    rows: int  # examples x variants in one resumed pass, with its gradient
    kept: int  # the most bytes of recordings that are cached
    recording: int  # bytes of one example's recording, at most
    logits: int  # positions x variants whose logits are held at once
    dictionaries: int = 0  # the most bytes of dictionaries on the device at once

    def halved(self) -> "Limits | None":
        """Smaller limits, for after memory has run out. None if nothing smaller is possible."""
        smaller = Limits(
            max(1, self.examples // 2),
            max(1, self.rows // 2),
            0 if self.rows <= 32 else self.kept // 4,
            self.recording,
            max(1, self.logits // 2),
            0 if self.rows <= 32 else self.dictionaries // 2,
        )
        return None if smaller == self else smaller


def limits(
    model: Any,
    tokens: int,
    one_token_replay: bool,
    memory: int,
    all_positions: bool = False,
    site_kinds: int = 1,
) -> Limits:
    """The limits for this model within `memory` bytes, for examples of `tokens` tokens.

    The estimates of what a pass needs are generous. If memory runs out anyway, `Subject.shrink` halves the limits.
    """
    config, unembedding = model.config.get_text_config(), model.get_input_embeddings().weight
    vector = config.hidden_size * unembedding.element_size()  # the bytes of one token's hidden state
    blocks = config.num_hidden_layers
    # The head has a centred copy of the unembedding, and may round that to bfloat16.
    weights = bytes_on_first_device(model) + bytes_of_copies(model) + unembedding.nbytes * 3 // 2
    spare = max(0, memory - _RUNTIME - weights)
    # A quarter of what is spare goes to one pass, a quarter to dictionaries, and half to recordings.
    working, most = spare // 4, _MOST_CPU_ROWS if unembedding.is_cpu else _MOST_ROWS
    # Autograd keeps about 24 vectors for each token and block; the measures hold about five tables of logits.
    graph, tables = 24 * blocks * vector * (2 if one_token_replay else tokens), 5 * unembedding[:, 0].nbytes

    if all_positions:
        # What enters each block, and its sites' outputs.
        recording = ((1 + site_kinds) * blocks + 2) * tokens * vector
        rows = min(max(1, working * 3 // 4 // graph), max(1, _MOST_TOKENS_PER_ROW * most // tokens), most)
        # A pass takes few examples and many variants, since the variants of one example share its clean logits.
        logits = min(max(1, working // 4 // tables), most)
        return Limits(max(1, rows // 4), rows, spare // 2, recording, logits, spare // 4)

    # A recording for token replay holds the keys and values of each block after the first. Other recordings hold
    # the residual stream. A config that does not give its key heads is taken to have one for each query head.
    heads = getattr(config, "num_attention_heads", 1)
    head_width = getattr(config, "head_dim", None) or config.hidden_size / heads
    keys = (getattr(config, "num_key_value_heads", None) or heads) * head_width / config.hidden_size
    recording = int(
        ((2 * keys * (blocks - 1) if one_token_replay else blocks + 1) * tokens + 4 * blocks) * vector
    )
    rows = min(max(1, working // (graph + tables)), most)
    examples = min(max(1, working // (recording + 24 * tokens * vector)), rows)
    return Limits(examples, rows, spare // 2, recording, rows, spare // 4)


def tokens_with_gradient(model: Any, memory: int) -> int:
    """How many tokens may pass through all blocks at once, if autograd keeps its graph."""
    config, unembedding = model.config.get_text_config(), model.get_input_embeddings().weight
    spare = max(0, memory - _RUNTIME - bytes_on_first_device(model) - unembedding.nbytes)
    graph = 48 * config.num_hidden_layers * config.hidden_size * unembedding.element_size()
    most = (
        _MOST_CPU_NUMBERS // config.hidden_size if unembedding.is_cpu else _MOST_TOKENS_PER_ROW * _MOST_ROWS
    )
    return max(1, min(spare // 2 // graph, most))


def give_back() -> None:
    """Returns freed memory to the system.

    glibc keeps the holes that freed tensors leave between recordings, and they can double the size of a process.
    """
    if _TRIM:
        _TRIM(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error means that memory ran out.

    The CPU allocator, cuBLAS and cuSOLVER say so only in their messages.
    """
    signs = ("can't allocate memory", "_STATUS_ALLOC_FAILED", "CUDA error: out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
