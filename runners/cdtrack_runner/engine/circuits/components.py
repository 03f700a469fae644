"""A model's components, and the places at which their activations are read and changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import bypassed, edited, hidden, with_hidden

HEAD, MLP = "head", "mlp"


class Component(NamedTuple):
    site: str  # "head" or "mlp"; or "attention" or "mixer", for a whole one whose heads cannot be parted
    layer: int
    head: int | None

    @property
    def name(self) -> str:
        return f"{self.site} {self.layer}" if self.head is None else f"{self.layer}.{self.head}"


@dataclass(frozen=True, eq=False)
class Part:
    """A module that adds to the residual stream. It is one component, or one for each of its heads.

    Its **values** are its output or, if it has heads, its projection's input, where they lie side by side.
    Since the projection is linear, mixing a head's slice of that input equals mixing the head's activation.
    """

    site: str
    layer: int
    module: nn.Module
    projection: nn.Module | None
    gates: range  # its components' numbers

    def edited(self, edit: Callable[[Tensor], Tensor | None]) -> AbstractContextManager[object]:
        """`edit` sees the values, and may return others."""
        if self.projection is None:
            return edited(self.module, edit)
        return self.projection.register_forward_pre_hook(lambda _, inputs: edit(inputs[0]))

    def output(self, values: Tensor) -> Tensor:
        return values if self.projection is None else self.projection.forward(values)

    def mixed(self, own: Tensor, ablated: Tensor, gates: Tensor, changed: Tensor) -> Tensor:
        """The values under the whole model's `gates` (C,). Only the tokens in `changed` (n, T) get any of `ablated`."""
        closed = 1 - gates[self.gates.start : self.gates.stop].to(own)
        by_gate = len(self.gates), -1
        # OPT runs its MLP on (n T, d).
        by_token = own.reshape(*changed.shape, -1).unflatten(-1, by_gate)
        share = changed[..., None, None] * closed[:, None]
        return torch.lerp(by_token, ablated.to(own).unflatten(-1, by_gate), share).reshape(own.shape)


class Components(Sequence[Component]):
    """Numbered in the order in which the model computes them."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.parts: list[Part] = []
        self._components: list[Component] = []
        for layer in range(len(anatomy.blocks)):
            projection = anatomy.projection(layer)
            for mixer in anatomy.mixers(layer):
                if any(module is projection for module in mixer.modules()):
                    self._add(HEAD, layer, mixer, projection, range(anatomy.heads))
                else:
                    self._add("attention" if "Attention" in type(mixer).__name__ else "mixer", layer, mixer)
            for mlp in anatomy.mlps(layer):
                self._add(MLP, layer, mlp)
        self.part_of = [part for part in self.parts for _ in part.gates]

    def _add(
        self,
        site: str,
        layer: int,
        module: nn.Module,
        projection: nn.Module | None = None,
        heads: Iterable[int | None] = (None,),
    ) -> None:
        first = len(self._components)
        self._components += [Component(site, layer, head) for head in heads]
        self.parts.append(Part(site, layer, module, projection, range(first, len(self._components))))

    def __getitem__(self, number):  # type: ignore[no-untyped-def]
        return self._components[number]

    def __len__(self) -> int:
        return len(self._components)

    def named(self, names: Iterable[str]) -> Tensor:
        """(C,): true for these components."""
        own, wanted = [component.name for component in self], set(names)
        if unknown := wanted.difference(own):
            raise EngineError(
                f"The model has no component {min(unknown)!r}. They run from {own[0]!r} to {own[-1]!r}."
            )
        return torch.tensor([name in wanted for name in own])

    def names(self, chosen: Tensor) -> list[str]:
        return [
            component.name for component, is_chosen in zip(self, chosen.tolist(), strict=True) if is_chosen
        ]

    @contextmanager
    def edited(self, edit: Callable[[Part, Tensor], Tensor | None]) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.edited(partial(edit, part)))
            yield

    @contextmanager
    def recorded(self) -> Iterator[dict[Part, Any]]:
        """Collects each part's output, as its module returns it."""
        outputs: dict[Part, Any] = {}

        def keep(part: Part, _module: nn.Module, _inputs: Any, output: Any) -> None:
            outputs[part] = with_hidden(output, hidden(output).clone())

        with ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.module.register_forward_hook(partial(keep, part)))
            yield outputs

    @contextmanager
    def giving(self, recorded: Mapping[Part, Any], outputs: Mapping[Part, Tensor]) -> Iterator[None]:
        """The parts in `outputs` are not run, but give those, in the form in which they were `recorded`."""

        def give(part: Part, *_: Any, **__: Any) -> Any:
            return with_hidden(recorded[part], outputs[part].reshape(hidden(recorded[part]).shape).clone())

        with ExitStack() as stack:
            for part in outputs:
                stack.enter_context(bypassed(part.module, partial(give, part)))
            yield
