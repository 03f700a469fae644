"""Block replay: record what enters each block, then run every token from the site's block on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import hidden


@dataclass(frozen=True)
class BlockCall:
    block: nn.Module
    entering: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, entering: Tensor) -> Tensor:
        return hidden(self.block(entering, *self.args, **self.kwargs))


@contextmanager
def calls(blocks: Sequence[nn.Module]) -> Iterator[list[BlockCall]]:
    """Collects how the model calls each block: masks, rotary angles and whatever else it passes."""
    noted: list[BlockCall] = []

    def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = dict(kwargs)
        entering = args[0] if args else kwargs.pop("hidden_states")
        # Copied, since a block may write to its input.
        noted.append(BlockCall(block, entering.clone(), args[1:], kwargs))

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        yield noted


class BlockRecording:
    """It asks nothing of a block's insides, so it serves any positions, and blocks without attention."""

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        self._anatomy, self._batch = anatomy, batch
        self._first = len(anatomy.blocks) if first_layer is None else first_layer
        with calls(anatomy.blocks[self._first :]) as self._calls:
            self.activations, self._leaving = hook.read(anatomy, batch)
        self.final = batch.at_measured(self._leaving)
        held = (*self.activations, self._leaving, self.final, *(call.entering for call in self._calls))
        self.nbytes = sum(part.nbytes for part in held)

    def resume(self, layer: int, variants: Tensor) -> Tensor:
        return torch.stack([self._final(layer, one) for one in variants.unbind(1)], 1)

    def _final(self, layer: int, activation: Tensor) -> Tensor:
        own, *later = self._calls[layer - self._first :]
        if self._anatomy.site == "residual":
            stream = self._batch.with_changed(later[0].entering if later else self._leaving, activation)
        else:
            with hook.intervention(self._anatomy, self._batch, layer, activation):
                stream = own(own.entering.clone())
        for call in later:
            stream = call(stream)
        return self._batch.at_measured(stream)
