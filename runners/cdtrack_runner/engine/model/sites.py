"""Checking, on a real pass, that a model's sites mean what the method says.

It is read off autograd's graph, so it holds whatever norms and scales lie between the parts, and for weights of zero.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import edited, hidden, with_entering

_TOKEN_MIXER = re.compile("attn|attention|mixer|mamba")


class _Pass:
    """One pass, with a graph of its own for each block."""

    def __init__(self, anatomy: Anatomy, input_ids: Tensor) -> None:
        self.outputs: dict[nn.Module, list[Node]] = defaultdict(list)  # the hidden states come first
        self.shapes: dict[nn.Module, list[torch.Size]] = defaultdict(list)  # of each call's hidden states
        self.tensors_given: dict[nn.Module, int] = {}
        self.entering: dict[nn.Module, Node] = {}
        with ExitStack() as stack, torch.enable_grad():
            for site in (*anatomy.modules("attention"), *anatomy.modules("mlp")):
                # A block that writes to a view would take the view's node out of the graph.
                stack.enter_context(edited(site, torch.clone))
            for block in anatomy.blocks:
                stack.enter_context(block.register_forward_pre_hook(self._start_graph, with_kwargs=True))
                for module in block.modules():
                    stack.enter_context(module.register_forward_hook(self._note, with_kwargs=True))
            anatomy.model.base_model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))

    def _start_graph(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Cloned, since a block may write to its input.
        entering = (args[0] if args else kwargs["hidden_states"]).detach().requires_grad_().clone()
        self.entering[block] = entering.grad_fn
        return with_entering(entering, args, kwargs)

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        parts = output if isinstance(output, tuple | list) else [output]
        self.outputs[module] += [part.grad_fn for part in parts if isinstance(part, Tensor) and part.grad_fn]
        self.tensors_given[module] = sum(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        if parts and isinstance(parts[0], Tensor):
            self.shapes[module].append(hidden(output).shape)


def require_meaning(anatomy: Anatomy, input_ids: Tensor) -> None:
    """A block's output must follow from its input and its attention's and MLP's outputs, with no branch beside them."""
    seen, width = _Pass(anatomy, input_ids), anatomy.config.hidden_size
    by_token, flat = (*input_ids.shape, width), (input_ids.numel(), width)
    for layer, (block, site) in enumerate(zip(anatomy.blocks, anatomy.sites, strict=True)):
        if seen.shapes[block] != [by_token]:
            raise anatomy.unknown_design(f"block {layer} is not one call that gives each token one vector")
        # An `mlp` that is also given the residual stream returns their sum, which is not the site.
        if seen.shapes[site] not in ([by_token], [flat]) or (
            anatomy.site == "mlp" and seen.tensors_given[site] > 1
        ):
            fault: str | None = "is not one call from hidden states to hidden states"
        else:
            fault = _CHECKS[anatomy.site](anatomy, seen, layer)
        if fault:
            raise anatomy.unknown_design(f"{anatomy.site_path(layer)} {fault}")


def _of_mlp(anatomy: Anatomy, seen: _Pass, layer: int) -> str | None:
    block, site = anatomy.blocks[layer], seen.outputs[anatomy.sites[layer]]
    around = _sources(seen.outputs[block][:1], stop=site)
    before = _sources(site)
    beside = [
        name
        for name in _branches(seen, block, around, site)
        if not _TOKEN_MIXER.search(name) and before.isdisjoint(seen.outputs[block.get_submodule(name)])
    ]
    if beside:
        return f"is only part of its block's feed-forward output, beside {', '.join(beside)}"
    return _residual_fault(seen, block, site, around)


def _of_attention(anatomy: Anatomy, seen: _Pass, layer: int) -> str | None:
    block, module, mlps = anatomy.blocks[layer], anatomy.sites[layer], anatomy.modules("mlp")
    site, mlp = seen.outputs[module][:1], seen.outputs[mlps[layer]] if mlps else []
    around = _sources(seen.outputs[block][:1], stop=[*site, *mlp])
    if beside := [
        name for name in _branches(seen, block, around, mlp) if block.get_submodule(name) is not module
    ]:
        return (
            f"and the MLP do not give the whole of their block's output, which also has {', '.join(beside)}"
        )
    norms = [seen.outputs[one] for one in module.modules() if "Norm" in type(one).__name__]
    if any(site[0].next_functions[0][0] in outputs for outputs in norms):
        return "ends in a norm"
    return _residual_fault(seen, block, site, around)


def _of_residual(anatomy: Anatomy, seen: _Pass, layer: int) -> str | None:
    others = seen.outputs[anatomy.blocks[layer]][1:]
    following = [node for block in anatomy.blocks[layer + 1 : layer + 2] for node in seen.outputs[block][:1]]
    return None if _sources(following).isdisjoint(others) else "passes more than one stream to the next block"


_CHECKS = {"mlp": _of_mlp, "attention": _of_attention, "residual": _of_residual}


def _residual_fault(seen: _Pass, block: nn.Module, site: list[Node], around: set[Node]) -> str | None:
    if around.isdisjoint(site):
        return "does not add to its block's output"
    return None if seen.entering[block] in around else "holds the residual sum"


def _branches(seen: _Pass, block: nn.Module, around: set[Node], mlp: list[Node]) -> list[str]:
    """The modules with a matrix of their own that lie in `around`, and do not follow from the MLP's output."""
    return [
        name
        for name, module in block.named_modules()
        if any(own.ndim > 1 for own in module.parameters(recurse=False))
        and not around.isdisjoint(seen.outputs[module])
        and _sources(seen.outputs[module]).isdisjoint(mlp)
    ]


def _sources(nodes: Iterable[Node], stop: Collection[Node] = ()) -> set[Node]:
    """These nodes and all that lead to them, looking no further back than `stop`."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [
                earlier for earlier, _ in node.next_functions if earlier is not None and node not in stop
            ]
    return found
