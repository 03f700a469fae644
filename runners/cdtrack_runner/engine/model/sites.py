"""Checking, on a real pass, that a model's sites mean what the method says."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from cdtrack_runner.engine.model.families import Anatomy, unknown_design
from cdtrack_runner.engine.model.hooks import hidden

_TOKEN_MIXER = re.compile("attn|attention|mixer|mamba")


def require_whole_mlps(anatomy: Anatomy, input_ids: Tensor) -> None:
    """A block's output must follow from its input, its attention and its site, with no branch beside them.

    That is read off autograd's graph, so it holds whatever norms and scales lie between them, and for weights of zero.
    """
    outputs: dict[nn.Module, list[Node]] = defaultdict(list)
    plain_calls: list[bool] = []

    def note(module: nn.Module, _args: Any, output: Any) -> None:
        parts = output if isinstance(output, tuple | list) else [output]
        outputs[module] += [part.grad_fn for part in parts if isinstance(part, Tensor) and part.grad_fn]

    def note_site(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        # An `mlp` that is also given the residual stream returns their sum, which is not the site.
        tensors = sum(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        plain_calls.append(tensors == 1 and hidden(output).shape[:-1] == input_ids.shape)

    with ExitStack() as stack, torch.enable_grad():
        stack.enter_context(anatomy.sites[0].register_forward_hook(note_site, with_kwargs=True))
        for block in anatomy.blocks:
            stack.enter_context(block.register_forward_pre_hook(_start_graph, with_kwargs=True))
            for module in block.modules():
                stack.enter_context(module.register_forward_hook(note))
        anatomy.model.base_model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
    if plain_calls != [True]:
        raise unknown_design(
            anatomy.model, f"{anatomy.site_path(0)} is not one call from hidden states to hidden states"
        )
    for layer, (block, site) in enumerate(zip(anatomy.blocks, anatomy.sites, strict=True)):
        is_beside = partial(_is_beside, _sources(outputs[block]), _sources(outputs[site]), set(outputs[site]))
        if beside := [name for name, module in _weighted(block) if is_beside(outputs[module])]:
            raise unknown_design(
                anatomy.model,
                f"{anatomy.site_path(layer)} is only part of its block's feed-forward output, beside {', '.join(beside)}",
            )


def _start_graph(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Cloned, since a block may write to its input.
    entering = (args[0] if args else kwargs["hidden_states"]).detach().requires_grad_().clone()
    return ((entering, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": entering})


def _weighted(block: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules with a matrix of their own, but for attention's."""
    return [
        (name, module)
        for name, module in block.named_modules()
        if not _TOKEN_MIXER.search(name) and any(own.ndim > 1 for own in module.parameters(recurse=False))
    ]


def _is_beside(of_block: set[Node], of_site: set[Node], site: set[Node], own: list[Node]) -> bool:
    """Whether these outputs reach the block's, and neither lead to the site nor follow from it."""
    return not of_block.isdisjoint(own) and of_site.isdisjoint(own) and site.isdisjoint(_sources(own))


def _sources(nodes: Iterable[Node]) -> set[Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return found
