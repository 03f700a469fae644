"""A model made ready for interventions, by the fastest way that agrees with the plain hook."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels, tables
from cdtrack_runner.engine.errors import EngineError, require_finite
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import attention, hook
from cdtrack_runner.engine.intervention.blocks import BlockRecording
from cdtrack_runner.engine.intervention.memory import give_back, is_out_of_memory
from cdtrack_runner.engine.intervention.replay import CausalRecording, MaskedRecording
from cdtrack_runner.engine.model import placement, sites
from cdtrack_runner.engine.model.families import Anatomy, dissect
from cdtrack_runner.engine.model.head import Head, linear_head, whole_model_head

log = logging.getLogger(__name__)

# Numbers in a pass's residual stream.
_LARGE_PASS = 2**19
_PRECISION_EXAMPLES = 8
_ROUNDING_EXAMPLES = 64
# bfloat16 gives Pythia, GPT-2 and BERT up to half of this.
_MOST_ROUNDING_KL = 2.5e-3
_REPLAYS = {"causal": CausalRecording, "masked": MaskedRecording}


class Recording(Protocol):
    """A batch's untouched pass, which can be taken up again at a site."""

    activations: list[Tensor]  # by block: (changed positions, d)
    final: Tensor  # (measured positions, d): the last block's output
    nbytes: int

    def resume(self, layer: int, variants: Tensor) -> Tensor:
        """`final` with each of `variants` (changed, m, d) as the layer's activation: (measured, m, d)."""


@dataclass(frozen=True)
class Network:
    anatomy: Anatomy
    head: Head
    kind: str
    recorder: Callable[[Anatomy, Batch, int | None], Recording]

    @property
    def intervention(self) -> str:
        return "hook" if self.recorder is hook.HookRecording else "replay"

    @property
    def is_one_token(self) -> bool:
        """Whether a variant costs no more than one token's pass."""
        return self.recorder is CausalRecording

    @property
    def device(self) -> torch.device:
        return self.anatomy.model.device

    @torch.no_grad()
    def record(self, batch: Batch, first_layer: int | None) -> Recording:
        """It can resume from `first_layer` or later; with None, it only holds the activations."""
        numbers = batch.input_ids.numel() * self.anatomy.config.hidden_size
        if self.device.type == "cpu" and numbers >= _LARGE_PASS:
            give_back()
        with kernels.precision("float32"):
            return self.recorder(self.anatomy, batch, first_layer)


def freeze(model: Any, site: str = "mlp") -> Anatomy:
    model.eval().requires_grad_(False)
    model.config.use_cache = model.config.get_text_config().use_cache = False
    return dissect(model, site)


@torch.no_grad()
def prepare(model: Any, kind: str, examples: Batch, site: str = "mlp") -> Network:
    """Trust, but check: the fast head and replay are used only if they give what the plain hook gives."""
    anatomy = freeze(model, site)
    by_length = examples.attention_mask.sum(1).argsort(stable=True)
    probe = replace(examples, changed=None, measured=None).take(by_length[[0, -1]], model.device)
    sites.require_meaning(anatomy, probe.input_ids[1:, :4])
    reference = hook.HookRecording(anatomy, probe)
    head = _head(anatomy, probe, reference.final)
    if examples.changed is not None:
        probe = replace(probe, changed=probe.attention_mask.bool(), measured=probe.attention_mask.bool())
        reference = hook.HookRecording(anatomy, probe)
    trials = [_trial(reference, layer) for layer in _trial_layers(anatomy)]
    kernels.adopt(model)

    def agrees(network: Network) -> bool:
        return _holds(lambda: _replay_agrees(network.record(probe, 0), reference, trials))

    if examples.changed is None:
        with attention.take_over(model) as undo:
            if agrees(network := Network(anatomy, head, kind, _REPLAYS[kind])):
                undo.pop_all()
                return network
    if agrees(network := Network(anatomy, head, kind, BlockRecording)):
        return network
    # Where the model itself gives NaN, its cells fail with that cause.
    if reference.final.isfinite().all():
        log.warning(
            "Replay does not match the plain hook on this %s model. Using the hook, which is slower.",
            model.config.model_type,
        )
    return Network(anatomy, head, kind, hook.HookRecording)


def _head(anatomy: Anatomy, probe: Batch, final: Tensor) -> Head:
    heads: list[Head] = []

    def agrees(make: Callable[[Anatomy], Head]) -> bool:
        heads.append(make(anatomy))
        ours, theirs = heads[-1].logits(final), hook.logits(anatomy, probe)
        return _close(ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True))

    for make in (linear_head, partial(whole_model_head, skips_blocks=True)):
        if _holds(partial(agrees, make)):
            return heads[-1]
    return whole_model_head(anatomy)


@torch.no_grad()
def usable_precision(network: Network, examples: Batch, precision: str) -> str:
    """That precision if an unchanged activation, put back at it, keeps the prediction; else float32."""
    if precision == "float32":
        return precision
    at_target = replace(examples, changed=None, measured=None)
    recording = network.record(at_target.take(slice(_PRECISION_EXAMPLES), network.device), 0)
    log_p = network.head.log_probabilities(recording.final).double()

    def kl(layer: int) -> Tensor:
        with kernels.precision(precision):
            logits = network.head.logits(recording.resume(layer, recording.activations[layer][:, None]))
        return (log_p.exp() * (log_p - logits[:, 0].double().log_softmax(-1))).sum(-1).mean()

    noise = float(torch.stack([kl(layer) for layer in _trial_layers(network.anatomy)]).max())
    if noise <= _MOST_ROUNDING_KL:
        return precision
    log.warning(
        "In %s, an unchanged activation of this checkpoint gets a KL of %.2g. Fitting its masks in float32 instead.",
        precision,
        noise,
    )
    return "float32"


@torch.no_grad()
def place_rounded(model: Any, where: placement.Placement, examples: Batch) -> float:
    """Places a model that is as it was saved. Gives the KL by which rounding it moves the first examples' predictions."""

    def log_probabilities() -> Tensor:
        pieces = tables.pieces(min(len(examples), _ROUNDING_EXAMPLES), _PRECISION_EXAMPLES)
        logits = [hook.logits(anatomy, at_target.take(rows, where.device)) for rows in pieces]
        return torch.cat(logits).double().log_softmax(-1)

    at_target = replace(fitted_to(model, examples), changed=None, measured=None)
    placement.place_all_but_matrices(model, where)
    anatomy = freeze(model, "residual")
    log_p = log_probabilities()
    placement.place_matrices(model, where)
    kl = (log_p.exp() * (log_p - log_probabilities())).sum(-1).mean()
    return float(require_finite(kl, "the model's output").clamp_min(0))


def fitted_to(model: Any, examples: Batch) -> Batch:
    """Padding is never read, so a pad token that was added to the tokenizer alone gives way to any other."""
    vocabulary, ids = model.get_input_embeddings().weight.shape[0], examples.input_ids
    ids = torch.where((examples.attention_mask == 0) & (ids >= vocabulary), 0, ids)
    if (
        largest := max(int(held.max()) for held in (ids, examples.gold, examples.foil) if held is not None)
    ) >= vocabulary:
        raise EngineError(
            f"The tokenizer gives the id {largest}, but the model has {vocabulary} tokens. "
            "Set `tokenizer` to the one that the model was trained with."
        )
    return replace(examples, input_ids=ids)


def _trial_layers(anatomy: Anatomy) -> list[int]:
    return sorted({0, len(anatomy.blocks) // 2, len(anatomy.blocks) - 1})


def _trial(reference: Recording, layer: int) -> tuple[int, Tensor, Tensor]:
    activation = reference.activations[layer]
    variants = torch.stack([activation.flip(0), activation.roll(1, -1) * 2], 1)
    return layer, variants, reference.resume(layer, variants)


def _replay_agrees(replay: Recording, reference: Recording, trials: list[tuple[int, Tensor, Tensor]]) -> bool:
    return all(map(_close, replay.activations, reference.activations)) and all(
        _close(replay.resume(layer, variants), expected) for layer, variants, expected in trials
    )


def _close(ours: Tensor, theirs: Tensor) -> bool:
    """NaN on either side is not close."""
    return ours.shape == theirs.shape and bool(
        ((ours - theirs).norm(dim=-1) <= 1e-3 * theirs.norm(dim=-1)).all()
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
