"""Block replay: record what enters each block, then run every token from the site's block on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.intervention.layouts import Tokens, plain
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import hidden, only_at
from cdtrack_runner.engine.site import Site


@dataclass(frozen=True)
class BlockCall:
    """How the model called a block, so that it can be called again on another input."""

    block: nn.Module
    entering: Tensor  # the hidden states that the block was given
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
    """A `network.Recording` that reruns whole blocks.

    It assumes only that an MLP acts on each token by itself, so it suits any positions and any attention or mixer.
    """

    def __init__(self, anatomy: Anatomy, tokens: Tokens, first_layer: int | None) -> None:
        self._anatomy, self._tokens = anatomy, plain(tokens)
        self._first = len(anatomy.blocks) if first_layer is None else first_layer
        with calls(anatomy.blocks[self._first :]) as self._calls:
            self.activations, self._leaving = hook.read(anatomy, self._tokens)
        self.final = self._tokens.at_measured(self._leaving)
        ids = self._tokens.input_ids
        places = torch.arange(ids.numel(), device=ids.device).view(*ids.shape, 1)
        self._measured_places = self._tokens.at_measured(places)[:, 0]
        marked = self._tokens.with_changed(places, -torch.ones_like(self._tokens.at_changed(places)))
        self._unchanged_places = places[marked >= 0]
        tensors = (
            *self.activations.values(),
            self._leaving,
            self.final,
            *(call.entering for call in self._calls),
        )
        self.nbytes = sum(tensor.nbytes for tensor in tensors)

    def resume(self, changes: Mapping[Site, Tensor]) -> Tensor:
        return torch.stack([self._final(variant) for variant in hook.each_variant(changes)], 1)

    def _final(self, changes: Mapping[Site, Tensor]) -> Tensor:
        layer = min(changes).layer
        first, *later = self._calls[layer - self._first :]
        with hook.patched(self._anatomy, self._tokens, changes), self._without_idle_mlps(changes):
            if (block_output := Site("residual", layer)) in changes:
                # The block need not run, since the change overwrites whatever it would do differently.
                clean = later[0].entering if later else self._leaving
                stream = self._tokens.with_changed(clean, changes[block_output])
            else:
                stream = first(first.entering.clone())
            for call in later:
                stream = call(stream)
        return self._tokens.at_measured(stream)

    @contextmanager
    def _without_idle_mlps(self, changes: Mapping[Site, Tensor]) -> Iterator[None]:
        """The last MLP runs only where the output is measured, and a changed one only where its output is not replaced."""
        last = len(self._anatomy.blocks) - 1
        needed = {site.layer: self._unchanged_places for site in changes if site.kind == "mlp"}
        with ExitStack() as stack:
            for layer, places in (needed | {last: self._measured_places}).items():
                # A block may have no MLP, as in Mamba.
                for mlp in self._anatomy.mlps(layer)[-1:] if len(places) else ():
                    stack.enter_context(only_at(mlp, places))
            yield
