"""A model made ready for interventions, by the fastest way that agrees with the plain hook."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import attention, hook
from cdtrack_runner.engine.intervention.memory import give_back, is_out_of_memory
from cdtrack_runner.engine.intervention.replay import CausalRecording, MaskedRecording
from cdtrack_runner.engine.model.families import Anatomy, dissect, unknown_design
from cdtrack_runner.engine.model.head import Head, linear_head, whole_model_head
from cdtrack_runner.engine.model.hooks import hidden

log = logging.getLogger(__name__)

# Numbers in a pass's residual stream.
_LARGE_PASS = 2**19
_REPLAYS = {"causal": CausalRecording, "masked": MaskedRecording}


class Recording(Protocol):
    """A batch's untouched pass, which can be taken up again at a site."""

    activations: list[Tensor]  # by block: (n, d)
    final: Tensor  # (n, d): the last block's output at the target
    nbytes: int

    def resume(self, layer: int, variants: Tensor) -> Tensor:
        """`final` with each of `variants` (n, m, d) as the layer's activation: (n, m, d)."""


@dataclass(frozen=True)
class Network:
    anatomy: Anatomy
    head: Head
    kind: str
    intervention: str  # "replay" or "hook"

    @property
    def device(self) -> torch.device:
        return self.anatomy.model.device

    @torch.no_grad()
    def record(self, batch: Batch, first_layer: int | None) -> Recording:
        """It can resume from `first_layer` or later; with None, it only holds the activations."""
        numbers = batch.input_ids.numel() * self.anatomy.model.config.hidden_size
        if self.device.type == "cpu" and numbers >= _LARGE_PASS:
            give_back()
        with kernels.precision("float32"):
            if self.intervention == "hook":
                return hook.HookRecording(self.anatomy, batch)
            return _REPLAYS[self.kind](self.anatomy, batch, first_layer)


def freeze(model: Any) -> Anatomy:
    model.eval().requires_grad_(False)
    model.config.use_cache = False
    return dissect(model)


@torch.no_grad()
def prepare(model: Any, kind: str, examples: Batch) -> Network:
    """Trust, but check: the fast head and replay are used only if they give what the plain hook gives."""
    anatomy = freeze(model)
    by_length = examples.attention_mask.sum(1).argsort(stable=True)
    probe = examples.take(by_length[[0, -1]], model.device)
    _require_plain_sites(anatomy, probe)
    reference = hook.HookRecording(anatomy, probe)

    heads: list[Head] = []

    def head_agrees() -> bool:
        heads.append(linear_head(anatomy))
        ours, theirs = heads[0].logits(reference.final), hook.logits(anatomy, probe)
        return _close(ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True))

    head = heads[0] if _holds(head_agrees) else whole_model_head(anatomy)

    trials = [
        _trial(reference, layer) for layer in sorted({0, len(anatomy.blocks) // 2, len(anatomy.blocks) - 1})
    ]
    kernels.adopt(model)
    if model.config._attn_implementation in ("sdpa", attention.NAME):
        model.config._attn_implementation = attention.NAME
        network = Network(anatomy, head, kind, "replay")
        if _holds(lambda: _replay_agrees(network.record(probe, 0), reference, trials)):
            return network
        model.config._attn_implementation = "sdpa"
    log.warning(
        "Replay does not match the plain hook on this %s model. Using the hook, which is slower.",
        model.config.model_type,
    )
    return Network(anatomy, head, kind, "hook")


def require_fit(model: Any, examples: Batch) -> None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if (largest := int(max(examples.input_ids.max(), examples.gold.max()))) >= vocabulary:
        raise EngineError(
            f"The tokenizer gives the id {largest}, but the model has {vocabulary} tokens. "
            "Set `tokenizer` to the one that the model was trained with."
        )


def _require_plain_sites(anatomy: Anatomy, probe: Batch) -> None:
    """An `mlp` that is also given the residual stream returns their sum, which is not the site."""
    seen: list[bool] = []

    def note(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        tensors = sum(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
        seen.append(tensors == 1 and hidden(output).shape[:-1] == probe.input_ids.shape)

    with anatomy.sites[0].register_forward_hook(note, with_kwargs=True):
        hook.run(anatomy.model.base_model, probe)
    if seen != [True]:
        raise unknown_design(
            anatomy.model, f"{anatomy.site_path(0)} is not one call from hidden states to hidden states"
        )


def _trial(reference: Recording, layer: int) -> tuple[int, Tensor, Tensor]:
    activation = reference.activations[layer]
    variants = torch.stack([activation.flip(0), activation.roll(1, -1) * 2], 1)
    return layer, variants, reference.resume(layer, variants)


def _replay_agrees(replay: Recording, reference: Recording, trials: list[tuple[int, Tensor, Tensor]]) -> bool:
    return all(map(_close, replay.activations, reference.activations)) and all(
        _close(replay.resume(layer, variants), expected) for layer, variants, expected in trials
    )


def _close(ours: Tensor, theirs: Tensor) -> bool:
    # NaN passes: that is no fault of the fast path, and the cell fails on it later, with the cause.
    return (
        ours.shape == theirs.shape and not ((ours - theirs).norm(dim=-1) > 1e-3 * theirs.norm(dim=-1)).any()
    )


def _holds(check: Callable[[], bool]) -> bool:
    """A design that we do not know may break a fast path in any way."""
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("A fast path raised %r", error)
        return False
