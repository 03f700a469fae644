"""Token replay: record a batch once, then run only what a change at the target token can reach.

The variants of a change go through a block side by side, as if they were further tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import blocks, hook
from cdtrack_runner.engine.intervention.attention import Call, handled
from cdtrack_runner.engine.intervention.blocks import BlockCall
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import StopPass, bypassed, edited, hidden, with_entering, with_hidden
from cdtrack_runner.engine.site import Site


class _TokenRecording(ABC):
    """What the causal and the masked recording share. Each is made in two passes.

    The first pass runs all tokens up to the last block's attention, and notes each attention's output at the
    target. The second runs the target token alone, with those outputs in place of attention. Everything but
    attention acts on each token separately, so the second pass gives the true activations at the target. It also
    captures the arguments with which any block can be run on that one token again.
    """

    causal: bool

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        """Keeps what is needed to resume from `first_layer` or later. With None, it keeps only the activations."""
        self._anatomy, self._batch = anatomy, batch
        self._last = len(anatomy.blocks) - 1
        self._first_kept = self._last + 1 if first_layer is None else first_layer + 1
        self._attended: list[Tensor] = []  # each block's attention at the target: (n, 1, heads, head width)
        # The output at the target of each site's module and each attention module, with any tuple around it.
        self._outputs: dict[nn.Module, Any] = {}
        self.nbytes = 0
        self._pass_target(self._pass_all_tokens())
        self.activations = {
            site: hidden(self._outputs[anatomy.module(site)]).flatten(0, -2) for site in anatomy.sites
        }

    def _pass_all_tokens(self) -> Tensor:
        """Notes each attention's output at the target. Gives what enters the first block there, (n, 1, d)."""
        batch = self._batch

        def attend(call: Call) -> Tensor:
            layer, block_call = len(self._attended), calls.pop()
            if layer == 0:
                embedded.append(batch.at_target(block_call.entering)[:, None])
            if layer >= self._first_kept:
                self._keep(layer, block_call, call)
            if layer == self._last:
                self._attended.append(call.for_target(batch.position, self.causal))
                raise StopPass
            output = call.as_usual()
            self._attended.append(batch.at_target(output)[:, None])
            return output

        embedded: list[Tensor] = []
        with blocks.calls(self._anatomy.blocks) as calls, handled(attend), suppress(StopPass):
            hook.run(self._anatomy.model.base_model, batch)
        return embedded[0]

    def _pass_target(self, embedded: Tensor) -> None:
        """The second pass. `embedded` (n, 1, d) is what enters the first block at the target."""
        anatomy, batch, attended, finals = self._anatomy, self._batch, iter(self._attended), list[Tensor]()

        def enter(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return with_entering(embedded, args, kwargs)

        def note(module: nn.Module, _args: Any, output: Any) -> None:
            self._outputs[module] = with_hidden(output, hidden(output).clone())

        with ExitStack() as stack:
            stack.enter_context(anatomy.blocks[0].register_forward_pre_hook(enter, with_kwargs=True))
            self._on_target = stack.enter_context(blocks.calls(anatomy.blocks))
            stack.enter_context(handled(lambda _: next(attended)))
            stack.enter_context(edited(anatomy.blocks[-1], finals.append))
            for module in {*map(anatomy.module, anatomy.sites), *anatomy.modules("attention")}:
                stack.enter_context(module.register_forward_hook(note))
            anatomy.model.base_model(
                input_ids=batch.at_target(batch.input_ids)[:, None], position_ids=batch.position[:, None]
            )
        self.final = finals[0][:, 0]

    @abstractmethod
    def _keep(self, layer: int, block_call: BlockCall, call: Call) -> None:
        """Keeps what running this block again will need."""

    @abstractmethod
    def resume(self, changes: Mapping[Site, Tensor]) -> Tensor: ...

    def _leave_first_block(self, changes: Mapping[Site, Tensor]) -> Tensor:
        """Runs the earliest changed block on the target's clean input, with the changes applied.

        Returns its output (n, m, d).
        """
        anatomy, layer = self._anatomy, min(changes).layer
        if (block_output := Site("residual", layer)) in changes:
            return changes[block_output]
        like, on_target = changes[min(changes)], self._on_target[layer]

        def copied(values: Tensor) -> Tensor:
            # Falcon adds to a module's output in place.
            return values.expand_as(like).clone(memory_format=torch.contiguous_format)

        def giving(module: nn.Module, values: Tensor) -> AbstractContextManager[None]:
            recorded, copy = self._outputs[module], copied(values)
            # OPT's MLP gives its output flattened to (n * m, d).
            shaped = copy.flatten(0, 1) if hidden(recorded).ndim == 2 else copy
            return bypassed(module, lambda *_, **__: with_hidden(recorded, shaped))

        # This block's attention is unaffected, so its recorded output is reused. The module runs only if one of its
        # heads is changed, since that happens inside it.
        changes_head = any(site.layer == layer and site.head is not None for site in changes)
        attentions = [] if changes_head else anatomy.modules("attention")[layer : layer + 1]
        outputs = {module: hidden(self._outputs[module]) for module in attentions}
        outputs |= {anatomy.module(site): values for site, values in changes.items() if site.layer == layer}
        with ExitStack() as stack:
            stack.enter_context(handled(lambda _: self._attended[layer].expand(-1, like.shape[1], -1, -1)))
            for module, values in outputs.items():
                stack.enter_context(giving(module, values))
            return on_target(copied(on_target.entering))

    @contextmanager
    def _patched_at_target(self, changes: Mapping[Site, Tensor]) -> Iterator[None]:
        """While blocks run on the target alone, these sites give their values (n, m, d)."""

        def instead(values: Tensor, output: Tensor) -> Tensor:
            return values.reshape_as(output).clone(memory_format=torch.contiguous_format)

        with ExitStack() as stack:
            for site, values in changes.items():
                stack.enter_context(edited(self._anatomy.module(site), partial(instead, values)))
            yield


@dataclass(frozen=True)
class _Prefix:
    """One block's keys and values for the tokens before the target."""

    key: Tensor  # (n, key heads, T, head width)
    value: Tensor
    bias: Tensor  # (n, 1, 1, T + 1): 0 for the earlier tokens that the target sees and, last, for itself; else -inf

    def attend(self, call: Call) -> Tensor:
        """The m query tokens are variants of the target.

        Each attends to the prefix and to itself, and not to the other variants.
        """
        query, own_key, own_value = call.grouped(call.query).contiguous(), call.key, call.value
        if (sharing := call.query.shape[1] // call.key.shape[1]) > 1:
            own_key, own_value = own_key.repeat(1, 1, sharing, 1), own_value.repeat(1, 1, sharing, 1)
        scores = call.capped(torch.cat([query @ self.key.mT, (query * own_key).sum(-1, keepdim=True)], -1))
        scores = scores + self.bias
        if scores.is_cpu:
            scores = _without_negligible(scores)
        earlier, own = scores.softmax(-1).split([self.key.shape[2], 1], -1)
        return call.ungrouped(torch.addcmul(earlier @ self.value, own, own_value))


def _without_negligible(scores: Tensor) -> Tensor:
    """Attention scores, with -inf for the tokens whose weight would be under e⁻⁴⁰ of the largest: far too little to change a sum.

    Such weights and their gradients can be subnormal numbers, which Intel's processors multiply very slowly.
    """
    return scores.masked_fill(scores < scores.amax(-1, keepdim=True) - 40, -torch.inf)


class CausalRecording(_TokenRecording):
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
        # Copied, since these may be views that hold on to the queries too. The copies have the tokens side by side in
        # memory, which makes a CPU's products with a few queries quicker.
        key, value = (
            part.mT.clone(memory_format=torch.contiguous_format).mT for part in (call.key, call.value)
        )
        self._prefixes[layer] = _Prefix(key, value, nn.functional.pad(bias, (0, 1)))
        self.nbytes += key.nbytes + value.nbytes

    def resume(self, changes: Mapping[Site, Tensor]) -> Tensor:
        first = min(changes).layer
        stream = self._leave_first_block(changes)
        with self._patched_at_target(
            {site: values for site, values in changes.items() if site.layer > first}
        ):
            for layer in range(first + 1, self._last + 1):
                stream = self._run_block(layer, stream)
        return stream

    def resume_apart(self, variants: Mapping[Site, Tensor]) -> Tensor:
        """Like `resume`, but each variant changes only its own site.

        A site's variants are appended to those of earlier sites when the pass reaches its block, so that each block
        runs once for all.
        """
        first, *later = sorted(variants)
        stream = self._leave_first_block({first: variants[first]})
        for layer in range(first.layer, self._last + 1):
            if layer > first.layer:
                stream = self._run_block(layer, stream)
            if joining := [
                self._leave_first_block({site: variants[site]}) for site in later if site.layer == layer
            ]:
                stream = torch.cat([stream, *joining], 1)
        return stream

    def _run_block(self, layer: int, stream: Tensor) -> Tensor:
        with handled(self._prefixes[layer].attend):
            return self._on_target[layer](stream)


class MaskedRecording(_TokenRecording):
    """Other positions see the change, so the blocks between the site and the last need every token."""

    causal = False

    def __init__(self, anatomy: Anatomy, batch: Batch, first_layer: int | None) -> None:
        self._on_all: dict[int, BlockCall] = {}
        super().__init__(anatomy, batch, first_layer)

    def _keep(self, layer: int, block_call: BlockCall, call: Call) -> None:
        self._on_all[layer] = block_call
        self.nbytes += block_call.entering.nbytes

    def resume(self, changes: Mapping[Site, Tensor]) -> Tensor:
        first, leaving = min(changes).layer, self._leave_first_block(changes)
        if first == self._last:
            return leaving
        variants = zip(leaving.unbind(1), hook.each_variant(changes), strict=True)
        return torch.cat([self._run_later_blocks(first, target, variant) for target, variant in variants], 1)

    def _run_later_blocks(self, first: int, target: Tensor, changes: Mapping[Site, Tensor]) -> Tensor:
        """Runs one variant through the blocks after `first`.

        `target` (n, d) is that block's changed output at the target.
        """
        batch, attended = self._batch, list[Tensor]()
        stream = batch.with_target(self._on_all[first + 1].entering, target)
        with hook.patched(self._anatomy, batch, changes):
            for layer in range(first + 1, self._last):
                stream = self._on_all[layer](stream)

        # In the last block only attention needs all tokens, for their keys and values. The rest runs on the target
        # alone.
        def attend_and_stop(call: Call) -> Tensor:
            attended.append(call.for_target(batch.position, causal=False))
            raise StopPass

        with handled(attend_and_stop), suppress(StopPass):
            self._on_all[self._last](stream)
        with handled(lambda _: attended[0]), self._patched_at_target(changes):
            return self._on_target[self._last](batch.at_target(stream)[:, None])
