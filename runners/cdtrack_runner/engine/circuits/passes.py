"""Running some rows with components ablated: by the plain hook, and by replay, which computes less."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.circuits.components import MLP, Components, Part
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import blocks, hook, layouts
from cdtrack_runner.engine.intervention.layouts import Tokens
from cdtrack_runner.engine.intervention.tails import Tail
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import hidden, only_at

# By part: (n, T, width) or, if all tokens get the same, (width,).
Values = Mapping[Part, Tensor]


class HookedPass:
    """Runs the whole model on every token, each time. It is replay's reference, and its fallback.

    Components are ablated at the tokens in `batch.changed`. Each method gives the last block's output at the
    measured rows, (measured rows, d).
    """

    def __init__(self, anatomy: Anatomy, components: Components, batch: Batch, means: Values | None) -> None:
        """Without `means`, a closed gate gives the component's activation on the counterfactual."""
        self._anatomy, self._components, self.batch, self._means = anatomy, components, batch, means
        self.tokens = layouts.plain(batch)

    def gated(self, gates: Tensor) -> Tensor:
        """Differentiable by the gates (C,)."""
        ablated, changed = self._ablated, self._changed
        with self._components.edited(lambda part, own: part.mixed(own, ablated[part], gates, changed)):
            return self._run(self.tokens)

    @cached_property
    def clean(self) -> tuple[Values, Tensor]:
        """Each part's values, and the output."""
        return self._read(self.tokens)

    def alone(self, component: int) -> Tensor:
        """With only that component ablated."""
        return self.gated(self._all_but(component))

    def direct(self, component: int) -> Tensor:
        """With that component ablated while all others give their clean outputs, so that only the last stream changes."""
        return self.frozen({**self.clean[0], **self._without(component)})

    def frozen(self, values: Values) -> Tensor:
        """With every part fixed to its `values`, whatever enters it."""
        with self._components.edited(lambda part, own: values[part].reshape(own.shape).clone()):
            return self._run(self.tokens)

    def _all_but(self, component: int) -> Tensor:
        return (torch.arange(len(self._components), device=self.batch.position.device) != component).float()

    def _without(self, component: int) -> Values:
        """The clean values of the component's part, with that component ablated."""
        part = self._components.part_of[component]
        gates = self._all_but(component)
        return {part: part.mixed(self.clean[0][part], self._ablated[part], gates, self._changed)}

    @cached_property
    def _changed(self) -> Tensor:
        return self._spread(self.batch.is_changed())

    def _spread(self, chosen: Tensor) -> Tensor:
        """From the batch's tokens to those that the model is run on."""
        if isinstance(self.tokens, Batch):
            return chosen
        return self.tokens.spread(chosen) & self.tokens.attention_mask.bool()

    @cached_property
    def _ablated(self) -> Values:
        return self._counterfactual() if self._means is None else self._means

    def _counterfactual(self) -> Values:
        return self._read(layouts.plain(self.batch.counterfactual()))[0]

    @torch.no_grad()
    def _read(self, tokens: Tokens) -> tuple[Values, Tensor]:
        values: dict[Part, Tensor] = {}

        def keep(part: Part, own: Tensor) -> None:
            # Copied, since Falcon adds to its MLP's output in place.
            values[part] = own.reshape(*tokens.input_ids.shape, -1).clone()

        with self._components.edited(keep):
            return values, self._run(tokens)

    def _run(self, tokens: Tokens) -> Tensor:
        return hook.final(self._anatomy, tokens)


@dataclass(frozen=True)
class _Recording:
    values: Values
    final: Tensor
    calls: list[blocks.BlockCall]
    outputs: dict[Part, Any]


class ReplayedPass(HookedPass):
    """Starts at the block that is changed, and runs the last block's MLP only where the output is measured."""

    @cached_property
    def clean(self) -> tuple[Values, Tensor]:
        return self._recording.values, self._recording.final

    def alone(self, component: int) -> Tensor:
        part, outputs = self._components.part_of[component], self._changed_output(component)
        if part.site == MLP:
            outputs = self._clean_outputs(part.layer) | outputs
        first, *later = self._recording.calls[part.layer :]
        with self._running(), self._components.giving(self._recording.outputs, outputs):
            stream = first(first.entering.clone())
            for call in later:
                stream = call(stream)
        return self.tokens.at_measured(stream)

    def direct(self, component: int) -> Tensor:
        layer, calls, final = self._components.part_of[component].layer, self._recording.calls, self.clean[1]
        outputs = self._clean_outputs(layer) | self._changed_output(component)
        with self._running(), self._components.giving(self._recording.outputs, outputs):
            leaving = self.tokens.at_measured(calls[layer](calls[layer].entering.clone()))
        if layer + 1 == len(calls):
            return leaving
        return final + (leaving - self.tokens.at_measured(calls[layer + 1].entering))

    @cached_property
    def _recording(self) -> _Recording:
        with blocks.calls(self._anatomy.blocks) as calls, self._components.recorded() as outputs:
            return _Recording(*self._read(self.tokens), calls, outputs)

    def _clean_outputs(self, layer: int) -> dict[Part, Tensor]:
        parts = [part for part in self._components.parts if part.layer == layer]
        return {part: hidden(self._recording.outputs[part]) for part in parts}

    def _changed_output(self, component: int) -> dict[Part, Tensor]:
        return {part: part.output(values) for part, values in self._without(component).items()}

    def _run(self, tokens: Tokens) -> Tensor:
        with self._running():
            return super()._run(tokens)

    def _running(self) -> AbstractContextManager[None]:
        last = self._components.parts[-1]
        if last.site != MLP or last.layer + 1 < len(self._anatomy.blocks):
            return nullcontext()
        return only_at(last.module, self._measured_places)

    @cached_property
    def _measured_places(self) -> Tensor:
        return self._spread(self.batch.is_measured()).flatten().nonzero()[:, 0]


class TailPass(ReplayedPass):
    """For causal models. The tokens before the first ablated one run only once, and so do those that candidates share."""

    def __init__(self, anatomy: Anatomy, components: Components, batch: Batch, means: Values | None) -> None:
        super().__init__(anatomy, components, batch, means)
        changed = batch.is_changed()
        if means is None:
            # Up to the first token at which the prompts differ, no activations differ.
            changed = changed & ((batch.input_ids != batch.counterfactual().input_ids).cumsum(1) > 0)
        self._start = (changed | batch.is_measured()).to(torch.uint8).argmax(1)
        self._tail = Tail(anatomy, batch, self._start)
        self.tokens = self._tail.tokens

    def _counterfactual(self) -> Values:
        other, own_tail = self.batch.counterfactual(), self._tail
        is_before = torch.arange(other.input_ids.shape[1], device=self._start.device) < self._start[:, None]
        if not ((other.input_ids != self.batch.input_ids) & is_before).any():
            return self._read(layouts.from_token(other, self._start))[0]
        self._tail = Tail(self._anatomy, other, self._start)
        try:
            return self._read(self._tail.tokens)[0]
        finally:
            self._tail = own_tail

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._tail.attending(), super()._running():
            yield
