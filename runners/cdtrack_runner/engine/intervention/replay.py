"""Replay: record a batch once, then run only what an intervention can change."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.intervention.attention import Call, handled
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import bypassed, edited, hidden


class _Reached(Exception):
    """Leaves a forward pass once the last block's attention is known at the target."""


@dataclass(frozen=True)
class _BlockCall:
    block: nn.Module
    entering: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, entering: Tensor) -> Tensor:
        return hidden(self.block(entering, *self.args, **self.kwargs))


@contextmanager
def _calls(blocks: Sequence[nn.Module]) -> Iterator[list[_BlockCall]]:
    """Collects how the model calls each block: masks, rotary angles and whatever else it passes."""
    calls: list[_BlockCall] = []

    def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = dict(kwargs)
        entering = args[0] if args else kwargs.pop("hidden_states")
        calls.append(_BlockCall(block, entering, args[1:], kwargs))

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


class _Recording(ABC):
    """Two passes: all tokens up to the last attention, then the target alone, given its attention outputs.

    Everything after attention acts on each token separately, so the second pass yields the activations,
    and the arguments with which to run any block on that one token again.
    """

    causal: bool

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        """Keeps what is needed to resume from `first_layer` or later; with None, nothing."""
        self._anatomy, self._batch = anatomy, batch
        self._last = len(anatomy.blocks) - 1
        self._first_kept = self._last + 1 if first_layer is None else first_layer + 1
        self._attended: list[Tensor] = []  # by block: (n, 1, heads, head width)
        self.activations: list[Tensor] = []
        self.nbytes = 0
        self._pass_target(self._pass_all_tokens())

    def _pass_all_tokens(self) -> Tensor:
        batch = self._batch

        def attend(call: Call) -> Tensor:
            layer, block_call = len(self._attended), calls.pop()
            if layer == 0:
                embedded.append(batch.at_target(block_call.entering)[:, None])
            if layer >= self._first_kept:
                self._keep(layer, block_call, call)
            if layer == self._last:
                self._attended.append(call.for_target(batch.position, self.causal))
                raise _Reached
            output = call.as_usual()
            self._attended.append(batch.at_target(output)[:, None])
            return output

        embedded: list[Tensor] = []
        with _calls(self._anatomy.blocks) as calls, handled(attend), suppress(_Reached):
            hook.run(self._anatomy.model.base_model, batch)
        return embedded[0]

    def _pass_target(self, embedded: Tensor) -> None:
        anatomy, batch, attended, finals = self._anatomy, self._batch, iter(self._attended), list[Tensor]()

        def enter(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return ((embedded, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": embedded})

        with ExitStack() as stack:
            stack.enter_context(anatomy.blocks[0].register_forward_pre_hook(enter, with_kwargs=True))
            self._on_target = stack.enter_context(_calls(anatomy.blocks))
            stack.enter_context(handled(lambda _: next(attended)))
            stack.enter_context(edited(anatomy.blocks[-1], finals.append))
            for site in anatomy.sites:
                stack.enter_context(
                    edited(site, lambda output: self.activations.append(output[:, 0].clone()))
                )
            anatomy.model.base_model(
                input_ids=batch.at_target(batch.input_ids)[:, None], position_ids=batch.position[:, None]
            )
        self.final = finals[0][:, 0]

    @abstractmethod
    def _keep(self, layer: int, block_call: _BlockCall, call: Call) -> None:
        """Keeps what running this block again will need."""

    @abstractmethod
    def resume(self, layer: int, variants: Tensor) -> Tensor: ...

    def _leave_site(self, layer: int, variants: Tensor) -> Tensor:
        """The site's block's output at the target, (n, m, d). The residual stream broadcasts over m."""
        on_target = self._on_target[layer]
        with (
            handled(lambda _: self._attended[layer]),
            bypassed(self._anatomy.sites[layer], lambda *_, **__: variants),
        ):
            return on_target(on_target.entering)


@dataclass(frozen=True)
class _Prefix:
    key: Tensor  # (n, key heads, T, head width)
    value: Tensor
    bias: Tensor  # (n, 1, 1, T): 0 for the earlier tokens that the target sees, else -inf

    def attend(self, call: Call) -> Tensor:
        """Each of the m query tokens sees the prefix and itself, and none of the others."""
        query = call.grouped(call.query)
        sharing = call.query.shape[1] // call.key.shape[1]
        own_key, own_value = call.key.repeat(1, 1, sharing, 1), call.value.repeat(1, 1, sharing, 1)
        scores = torch.cat([query @ self.key.mT + self.bias, (query * own_key).sum(-1, keepdim=True)], -1)
        earlier, own = scores.softmax(-1).split([self.key.shape[2], 1], -1)
        return call.ungrouped(earlier @ self.value + own * own_value)


class CausalRecording(_Recording):
    """The target is the last token, so an intervention cannot change the keys and values before it."""

    causal = True

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        self._prefixes: dict[int, _Prefix] = {}
        super().__init__(anatomy, batch, first_layer)

    def _keep(self, layer: int, block_call: _BlockCall, call: Call) -> None:
        position = self._batch.position
        itself = torch.arange(call.key.shape[2], device=position.device) == position[:, None]
        blocked = call.blocked(position, causal=True) | itself[:, None, None]
        bias = torch.zeros_like(blocked, dtype=call.key.dtype).masked_fill(blocked, -torch.inf)
        # Copied, since these may be views that hold on to the queries too.
        key, value = (part.clone(memory_format=torch.contiguous_format) for part in (call.key, call.value))
        self._prefixes[layer] = _Prefix(key, value, bias)
        self.nbytes += key.nbytes + value.nbytes

    def resume(self, layer: int, variants: Tensor) -> Tensor:
        return self.resume_together({layer: variants})

    def resume_together(self, variants: Mapping[int, Tensor]) -> Tensor:
        """Each layer's variants join the others as further query tokens, so that every block runs once."""
        first = min(variants)
        stream = self._leave_site(first, variants[first])
        for later in range(first + 1, self._last + 1):
            with handled(self._prefixes[later].attend):
                stream = self._on_target[later](stream)
            if later in variants:
                stream = torch.cat([stream, self._leave_site(later, variants[later])], 1)
        return stream


class MaskedRecording(_Recording):
    """Other positions see the change, so the blocks between the site and the last need every token."""

    causal = False

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        self._on_all: dict[int, _BlockCall] = {}
        super().__init__(anatomy, batch, first_layer)

    def _keep(self, layer: int, block_call: _BlockCall, call: Call) -> None:
        self._on_all[layer] = block_call
        self.nbytes += block_call.entering.nbytes

    def resume(self, layer: int, variants: Tensor) -> Tensor:
        leaving = self._leave_site(layer, variants)
        if layer == self._last:
            return leaving
        return torch.cat([self._after_site(layer, target) for target in leaving.unbind(1)], 1)

    def _after_site(self, layer: int, target: Tensor) -> Tensor:
        batch, attended = self._batch, list[Tensor]()
        stream = batch.with_target(self._on_all[layer + 1].entering, target)
        for later in range(layer + 1, self._last):
            stream = self._on_all[later](stream)

        def attend(call: Call) -> Tensor:
            attended.append(call.for_target(batch.position, causal=False))
            raise _Reached

        with handled(attend), suppress(_Reached):
            self._on_all[self._last](stream)
        with handled(lambda _: attended[0]):
            return self._on_target[self._last](batch.at_target(stream)[:, None])
