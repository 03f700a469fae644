"""Our own attention function, registered with transformers.

Through it, replay reads and replaces attention without copying any model's code.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "cdtrack"
_SDPA = AttentionInterface()["sdpa"]


@dataclass(frozen=True)
class Call:
    """What a block hands to its attention function."""

    module: nn.Module
    query: Tensor  # (n, heads, T, head width)
    key: Tensor  # (n, key heads, T, head width)
    value: Tensor
    mask: Tensor | None  # (n, 1, T, T): True where a query sees a key
    options: dict[str, Any]

    def as_usual(self) -> Tensor:
        """The attention's output as the model would compute it, (n, T, heads, head width)."""
        if self.options.get("softcap") is None:
            return _SDPA(self.module, self.query, self.key, self.value, self.mask, **self.options)[0]
        scores = self.capped(self.grouped(self.query) @ self.key.mT)
        tokens, seen = self.key.shape[2], self.mask
        if seen is None:
            seen = scores.new_ones(tokens, tokens, dtype=torch.bool).tril(
                0 if self.module.is_causal else tokens
            )
        # Not -inf: padding may see no key at all.
        by_head = scores.view(*self.query.shape[:3], tokens).masked_fill(~seen, torch.finfo(scores.dtype).min)
        return self.ungrouped(by_head.softmax(-1).view_as(scores) @ self.value)

    def capped(self, scores: Tensor) -> Tensor:
        """The attention scores after soft capping, in models such as Gemma 2 that have it."""
        cap = self.options.get("softcap")
        return scores if cap is None else (scores / cap).tanh() * cap

    def grouped(self, query: Tensor) -> Tensor:
        """The scaled queries as (n, key heads, queries, head width), where query heads that share a key head are joined."""
        scale = self.options.get("scaling") or query.shape[-1] ** -0.5
        return (query * scale).reshape(len(query), self.key.shape[1], -1, query.shape[-1])

    def ungrouped(self, output: Tensor) -> Tensor:
        """(n, key heads, queries of those heads, head width) -> (n, queries, heads, head width)"""
        return output.reshape(len(output), self.query.shape[1], -1, output.shape[-1]).transpose(1, 2)

    def blocked(self, position: Tensor, causal: bool) -> Tensor:
        """(n, 1, 1, T): the keys that each example's target does not see."""
        if self.mask is not None:
            rows = torch.arange(len(position), device=position.device)
            return ~self.mask.expand(len(position), -1, -1, -1)[rows, :, position][:, :, None]
        later = torch.arange(self.key.shape[2], device=position.device) > position[:, None]
        return (later & causal)[:, None, None]

    def for_target(self, position: Tensor, causal: bool) -> Tensor:
        """(n, 1, heads, head width): the usual output, at the target positions alone."""
        query = self.query[torch.arange(len(position), device=position.device), :, position][:, :, None]
        scores = self.capped(self.grouped(query) @ self.key.mT)
        return self.ungrouped(
            scores.masked_fill(self.blocked(position, causal), -torch.inf).softmax(-1) @ self.value
        )


_handler: ContextVar[Callable[[Call], Tensor]] = ContextVar("handler", default=Call.as_usual)


@contextmanager
def handled(handler: Callable[[Call], Tensor]) -> Iterator[None]:
    """Within the block, `handler` computes every attention of a model that has been taken over."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    return _handler.get()(Call(module, query, key, value, attention_mask, options)).contiguous(), None


def _attend_for_neo(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, None]:
    """GPT-Neo cannot use a registered attention function, so this replaces its `_attn` method.

    Its scores are not scaled, and its causal window is the buffer `bias`. The padding mask is not needed: padding
    is on the right, where no real token attends.
    """
    window = module.bias[:, :, : key.shape[2], : key.shape[2]]
    return _attend(module, query, key, value, window, scaling=1.0)[0].transpose(1, 2), None


def take_over(model: Any) -> ExitStack:
    """Routes the model's attention through this module, if the model allows it.

    Leaving the returned stack's `with` block undoes that. Call its `pop_all()` to keep the change.
    """
    undo, config = ExitStack(), model.config.get_text_config()
    if config.model_type == "gpt_neo":
        for module in model.modules():
            if hasattr(module, "_attn") and "_attn" not in vars(module):
                module._attn = partial(_attend_for_neo, module)
                undo.callback(delattr, module, "_attn")
    elif config._attn_implementation == "sdpa" or model._supports_attention_backend:
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = NAME
    return undo


@contextmanager
def eager(model: Any) -> Iterator[None]:
    """Within the block the model uses its own eager attention, even after `take_over`.

    Only that returns attention weights.
    """
    config = model.config.get_text_config()
    with ExitStack() as undo:
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = "eager"
        for module in model.modules():
            if "_attn" in vars(module):
                undo.callback(setattr, module, "_attn", vars(module).pop("_attn"))
        yield


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
