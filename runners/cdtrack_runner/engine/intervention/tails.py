"""Running a causal model on the **tail** of each example alone, given the keys and values of the tokens before it.

The tail may be a tree of candidates. Each token then attends to the example's beginning and to its own ancestors,
so tokens that candidates share are run once.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import layouts
from cdtrack_runner.engine.intervention.attention import Call, handled
from cdtrack_runner.engine.intervention.blocks import BlockRecording
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import StopPass
from cdtrack_runner.engine.site import Site

# The keys under which configs limit how far back a token sees.
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")


def can_run(anatomy: Anatomy, batch: Batch) -> bool:
    """Whether every example fits in the model's attention window, if it has one.

    `Tail` does not apply such a window.
    """
    windows = [
        window
        for key in _WINDOWS
        if isinstance(window := getattr(anatomy.config, key, None), int) and window > 0
    ]
    return all(int(batch.depths().max()) < window for window in windows)


class Tail:
    """A batch's tails, with the keys and values of their beginnings.

    To use it, run the model or any of its blocks on `tokens`, within `attending()` and after `attention.take_over`.
    It gives wrong numbers for a model that also mixes tokens outside attention, so compare it with the plain hook
    first.
    """

    def __init__(self, anatomy: Anatomy, batch: Batch, start: Tensor) -> None:
        """`start` (n,) is each example's first token of the tail, which must not lie after its target."""
        self.tokens = layouts.from_token(batch, start)
        self._beginnings: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # keys and values, by attention module
        if longest := int(start.max()):
            self._read_beginnings(anatomy, batch.input_ids[:, :longest])
        index, is_token = self.tokens.index, self.tokens.attention_mask.bool()
        ends = (
            batch.attention_mask.sum(1, keepdim=True)
            if batch.subtree_end is None
            else self.tokens.spread(batch.subtree_end)
        )
        of_tail = (
            (index[:, None] <= index[..., None]) & (index[..., None] < ends[:, None]) & is_token[:, None]
        )
        # Padding sees itself, since a token that sees nothing would give NaN.
        of_tail |= torch.eye(index.shape[1], dtype=torch.bool, device=index.device)
        of_beginning = torch.arange(longest, device=index.device) < start[:, None, None]
        self._sees = torch.cat([of_beginning.expand(-1, index.shape[1], -1), of_tail], 2)[:, None]
        self.nbytes = sum(part.nbytes for pair in self._beginnings.values() for part in pair)

    def attending(self) -> AbstractContextManager[None]:
        return handled(self._attend)

    @torch.no_grad()
    def _read_beginnings(self, anatomy: Anatomy, input_ids: Tensor) -> None:
        def keep(call: Call) -> Tensor:
            # Copied, since these may be views that hold on to the queries too.
            self._beginnings[call.module] = call.key.clone(), call.value.clone()
            if len(self._beginnings) == len(anatomy.blocks):
                raise StopPass
            return call.as_usual()

        with handled(keep), suppress(StopPass):
            anatomy.model.base_model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))

    def _attend(self, call: Call) -> Tensor:
        if self._beginnings:
            key, value = self._beginnings[call.module]
            call = replace(call, key=torch.cat([key, call.key], 2), value=torch.cat([value, call.value], 2))
        return replace(call, mask=self._sees).as_usual()


class TailRecording:
    """Block replay on the tail that begins at the first changed or measured token."""

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        start = (batch.is_changed() | batch.is_measured()).to(torch.uint8).argmax(1)
        # A beginning of a single token is not worth a pass of its own.
        self._tail = Tail(anatomy, batch, start * (start.max() > 1))
        with self._tail.attending():
            self._blocks = BlockRecording(anatomy, self._tail.tokens, first_layer)
        self.activations, self.final = self._blocks.activations, self._blocks.final
        self.nbytes = self._blocks.nbytes + self._tail.nbytes

    def resume(self, changes: Mapping[Site, Tensor]) -> Tensor:
        with self._tail.attending():
            return self._blocks.resume(changes)
