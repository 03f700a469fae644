"""Checking, on a real pass, that the modules which we take for a model's sites really are those sites.

The checks follow the edges of autograd's graph, and do not compare numbers. So they work whatever norms and scales
lie between the parts, and also if some weights are zero.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.model.families import Anatomy, unknown_design
from cdtrack_runner.engine.model.hooks import edited, hidden, with_entering
from cdtrack_runner.engine.site import Site

_TOKEN_MIXER = re.compile("attn|attention|mixer|mamba")


class _TracedPass:
    """One forward pass, with a separate autograd graph for each block."""

    def __init__(self, anatomy: Anatomy, input_ids: Tensor) -> None:
        self.outputs: dict[nn.Module, list[Node]] = defaultdict(list)  # autograd nodes, hidden states first
        self.shapes: dict[nn.Module, list[torch.Size]] = defaultdict(list)  # of each call's hidden states
        self.tensors_given: dict[nn.Module, int] = {}
        self.entering: dict[nn.Module, Node] = {}
        with ExitStack() as stack, torch.enable_grad():
            for layer, block in enumerate(anatomy.blocks):
                for module in (*anatomy.mixers(layer), *anatomy.mlps(layer)):
                    # A block that writes to a view would take the view's node out of the graph.
                    stack.enter_context(edited(module, torch.clone))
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
    """Raises unless each site's module gives one vector for each token, and is the whole of what its kind stands for.

    An MLP site, for one, must be the block's only feed-forward branch, and must not include the residual sum.
    """
    traced, width = _TracedPass(anatomy, input_ids), anatomy.config.hidden_size
    by_token, flat = (*input_ids.shape, width), (input_ids.numel(), width)
    for site in anatomy.sites:
        module = anatomy.module(site) if site.head is None else anatomy.projection(site.layer)
        assert module is not None
        if traced.shapes[anatomy.blocks[site.layer]] != [by_token]:
            cause = f"block {site.layer} is not one call that gives each token one vector"
            raise unknown_design(anatomy.model, site.kind, cause)
        # An `mlp` that is also given the residual stream returns their sum, which is not the site.
        if traced.shapes[module] not in ([by_token], [flat]) or (
            site.kind == "mlp" and traced.tensors_given[module] > 1
        ):
            fault: str | None = "is not one call from hidden states to hidden states"
        elif site.head is None:
            fault = _FAULTS[site.kind](anatomy, traced, site)
        else:
            fault = None
        if fault:
            raise unknown_design(anatomy.model, site.kind, f"{anatomy.site_path(site)} {fault}")


def require_whole_blocks(anatomy: Anatomy, input_ids: Tensor) -> None:
    """Raises unless attention and the MLP are all that each block adds to the residual stream, as circuits assume."""
    traced = _TracedPass(anatomy, input_ids)
    for layer, block in enumerate(anatomy.blocks):
        parts = [*anatomy.mixers(layer), *anatomy.mlps(layer)]
        outputs = [node for part in parts for node in traced.outputs[part][:1]]
        bypassing = _sources(traced.outputs[block][:1], stop=outputs)
        called = filter(None, (*parts, anatomy.projection(layer)))
        if not parts or any(len(traced.shapes[module]) != 1 for module in called):
            fault: str | None = "does not call its attention and its MLP once each"
        elif beside := _branches(traced, block, bypassing, outputs):
            fault = f"also has {', '.join(beside)}"
        else:
            fault = None if traced.entering[block] in bypassing else "has a part that holds the residual sum"
        if fault:
            raise EngineError(
                f"cdtrack cannot part a {anatomy.model.config.model_type} model into components: block {layer} {fault}. "
                'Leave "circuit" out of `stages`, or add a row for it to FAMILIES in cdtrack_runner/engine/model/families.py.'
            )


def _mlp_fault(anatomy: Anatomy, traced: _TracedPass, site: Site) -> str | None:
    block, output = anatomy.blocks[site.layer], traced.outputs[anatomy.module(site)]
    # What reaches the block's output by a way that does not lead through the MLP.
    bypassing = _sources(traced.outputs[block][:1], stop=output)
    before = _sources(output)
    beside = [
        name
        for name in _branches(traced, block, bypassing, output)
        if not _TOKEN_MIXER.search(name) and before.isdisjoint(traced.outputs[block.get_submodule(name)])
    ]
    if beside:
        return f"is only part of its block's feed-forward output, beside {', '.join(beside)}"
    return _sum_fault(traced, block, output, bypassing)


def _attention_fault(anatomy: Anatomy, traced: _TracedPass, site: Site) -> str | None:
    block, module, mlps = anatomy.blocks[site.layer], anatomy.module(site), anatomy.modules("mlp")
    output, mlp = traced.outputs[module][:1], traced.outputs[mlps[site.layer]] if mlps else []
    bypassing = _sources(traced.outputs[block][:1], stop=[*output, *mlp])
    beside = [
        name for name in _branches(traced, block, bypassing, mlp) if block.get_submodule(name) is not module
    ]
    if beside:
        return (
            f"and the MLP do not give the whole of their block's output, which also has {', '.join(beside)}"
        )
    norms = [traced.outputs[part] for part in module.modules() if "Norm" in type(part).__name__]
    if any(output[0].next_functions[0][0] in outputs for outputs in norms):
        return "ends in a norm"
    return _sum_fault(traced, block, output, bypassing)


def _residual_fault(anatomy: Anatomy, traced: _TracedPass, site: Site) -> str | None:
    other_outputs = traced.outputs[anatomy.blocks[site.layer]][1:]
    next_block = anatomy.blocks[site.layer + 1 : site.layer + 2]
    next_output = [node for block in next_block for node in traced.outputs[block][:1]]
    return (
        None
        if _sources(next_output).isdisjoint(other_outputs)
        else "passes more than one stream to the next block"
    )


# By kind of site. Each gives what is wrong with the site's module, or None.
_FAULTS = {"mlp": _mlp_fault, "attention": _attention_fault, "residual": _residual_fault}


def _sum_fault(traced: _TracedPass, block: nn.Module, output: list[Node], bypassing: set[Node]) -> str | None:
    """The module's output must be added to the residual stream, and not already hold it."""
    if bypassing.isdisjoint(output):
        return "does not add to its block's output"
    return None if traced.entering[block] in bypassing else "holds the residual sum"


def _branches(traced: _TracedPass, block: nn.Module, bypassing: set[Node], mlp: list[Node]) -> list[str]:
    """The modules with a matrix of their own that lie in `bypassing`, and do not follow from the MLP's output."""
    return [
        name
        for name, module in block.named_modules()
        if any(own.ndim > 1 for own in module.parameters(recurse=False))
        and not bypassing.isdisjoint(traced.outputs[module])
        and _sources(traced.outputs[module]).isdisjoint(mlp)
    ]


def _sources(nodes: Iterable[Node], stop: Collection[Node] = ()) -> set[Node]:
    """These nodes and all that lead to them, looking no further back than `stop`."""
    reached, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += [
                earlier for earlier, _ in node.next_functions if earlier is not None and node not in stop
            ]
    return reached
