"""Token replay: record a batch once, then run only what an intervention at the target can change."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import blocks, hook
from cdtrack_runner.engine.intervention.attention import Call, handled
from cdtrack_runner.engine.intervention.blocks import BlockCall
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import bypassed, edited, hidden, with_entering, with_hidden


class _Reached(Exception):
    """Leaves a forward pass once the last block's attention is known at the target."""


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
        # What each site and each attention gave at the target, as it returns it.
        self._outputs: dict[nn.Module, Any] = {}
        self.nbytes = 0
        self._pass_target(self._pass_all_tokens())
        self.activations = [hidden(self._outputs[site]).flatten(0, -2) for site in anatomy.sites]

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
        with blocks.calls(self._anatomy.blocks) as calls, handled(attend), suppress(_Reached):
            hook.run(self._anatomy.model.base_model, batch)
        return embedded[0]

    def _pass_target(self, embedded: Tensor) -> None:
        anatomy, batch, attended, finals = self._anatomy, self._batch, iter(self._attended), list[Tensor]()

        def enter(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return with_entering(embedded, args, kwargs)

        def note(site: nn.Module, _args: Any, output: Any) -> None:
            self._outputs[site] = with_hidden(output, hidden(output).clone())

        with ExitStack() as stack:
            stack.enter_context(anatomy.blocks[0].register_forward_pre_hook(enter, with_kwargs=True))
            self._on_target = stack.enter_context(blocks.calls(anatomy.blocks))
            stack.enter_context(handled(lambda _: next(attended)))
            stack.enter_context(edited(anatomy.blocks[-1], finals.append))
            for site in {*anatomy.sites, *anatomy.modules("attention")}:
                stack.enter_context(site.register_forward_hook(note))
            anatomy.model.base_model(
                input_ids=batch.at_target(batch.input_ids)[:, None], position_ids=batch.position[:, None]
            )
        self.final = finals[0][:, 0]

    @abstractmethod
    def _keep(self, layer: int, block_call: BlockCall, call: Call) -> None:
        """Keeps what running this block again will need."""

    @abstractmethod
    def resume(self, layer: int, variants: Tensor) -> Tensor: ...

    def _leave_site(self, layer: int, variants: Tensor) -> Tensor:
        """The site's block's output at the target, (n, m, d)."""
        anatomy, on_target = self._anatomy, self._on_target[layer]
        if anatomy.site == "residual":
            return variants

        def giving(module: nn.Module, values: Tensor) -> AbstractContextManager[None]:
            # Copied, since Falcon adds to it in place.
            output, copy = (
                self._outputs[module],
                values.expand_as(variants).clone(memory_format=torch.contiguous_format),
            )
            shaped = copy.flatten(0, 1) if hidden(output).ndim == 2 else copy
            return bypassed(module, lambda *_, **__: with_hidden(output, shaped))

        with ExitStack() as stack:
            stack.enter_context(
                handled(lambda _: self._attended[layer].expand(-1, variants.shape[1], -1, -1))
            )
            for module in anatomy.modules("attention")[layer : layer + 1]:
                stack.enter_context(giving(module, hidden(self._outputs[module])))
            stack.enter_context(giving(anatomy.sites[layer], variants))
            return on_target(
                on_target.entering.expand_as(variants).clone(memory_format=torch.contiguous_format)
            )


@dataclass(frozen=True)
class _Prefix:
    key: Tensor  # (n, key heads, T, head width)
    value: Tensor
    bias: Tensor  # (n, 1, 1, T + 1): 0 for the earlier tokens that the target sees and, last, for itself; else -inf

    def attend(self, call: Call) -> Tensor:
        """Each of the m query tokens sees the prefix and itself, and none of the others."""
        query, own_key, own_value = call.grouped(call.query).contiguous(), call.key, call.value
        if (sharing := call.query.shape[1] // call.key.shape[1]) > 1:
            own_key, own_value = own_key.repeat(1, 1, sharing, 1), own_value.repeat(1, 1, sharing, 1)
        scores = call.capped(torch.cat([query @ self.key.mT, (query * own_key).sum(-1, keepdim=True)], -1))
        earlier, own = (scores + self.bias).softmax(-1).split([self.key.shape[2], 1], -1)
        return call.ungrouped(torch.addcmul(earlier @ self.value, own, own_value))


class CausalRecording(_Recording):
    """The target is the last token, so an intervention cannot change the keys and values before it."""

    causal = True

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        self._prefixes: dict[int, _Prefix] = {}
        super().__init__(anatomy, batch, first_layer)

    def _keep(self, layer: int, block_call: BlockCall, call: Call) -> None:
        position = self._batch.position
        itself = torch.arange(call.key.shape[2], device=position.device) == position[:, None]
        blocked = call.blocked(position, causal=True) | itself[:, None, None]
        bias = torch.zeros_like(blocked, dtype=call.key.dtype).masked_fill(blocked, -torch.inf)
        # Copied, since these may be views that hold on to the queries too.
        key, value = (part.clone(memory_format=torch.contiguous_format) for part in (call.key, call.value))
        self._prefixes[layer] = _Prefix(key, value, nn.functional.pad(bias, (0, 1)))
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
        self._on_all: dict[int, BlockCall] = {}
        super().__init__(anatomy, batch, first_layer)

    def _keep(self, layer: int, block_call: BlockCall, call: Call) -> None:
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
