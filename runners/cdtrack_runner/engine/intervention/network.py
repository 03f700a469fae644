"""A model made ready for interventions, by the fastest way that agrees with the plain hook."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels, tables
from cdtrack_runner.engine.errors import EngineError, require_finite
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import attention, hook, tails
from cdtrack_runner.engine.intervention.blocks import BlockRecording
from cdtrack_runner.engine.intervention.memory import give_back, is_out_of_memory
from cdtrack_runner.engine.intervention.replay import CausalRecording, MaskedRecording
from cdtrack_runner.engine.model import placement, site_checks
from cdtrack_runner.engine.model.families import Anatomy, dissect
from cdtrack_runner.engine.model.head import Head, linear_head, whole_model_head
from cdtrack_runner.engine.site import Site

log = logging.getLogger(__name__)

# With this many numbers in a pass's residual stream, it pays to hand freed memory back to the system first.
_LARGE_PASS = 2**19
_ROUNDING_EXAMPLES, _ROUNDING_BATCH = 64, 8
_REPLAYS = {"causal": CausalRecording, "masked": MaskedRecording}


class Recording(Protocol):
    """A batch's clean pass, which can be resumed with some sites changed."""

    activations: dict[Site, Tensor]  # (changed rows, d)
    final: Tensor  # (measured rows, d): the last block's output
    nbytes: int

    def resume(self, changes: Mapping[Site, Tensor]) -> Tensor:
        """Runs m variants on to the last block's output, (measured rows, m, d).

        `changes` has the values (changed rows, m, d) for each site, and variant i changes all these sites at once.
        Blocks before the earliest site are not run again, except by the plain hook.
        """


@dataclass(frozen=True)
class Network:
    """A frozen model, with the head and the class of recording that `prepare` chose for it."""

    anatomy: Anatomy
    head: Head
    kind: str  # "causal" or "masked"
    recorder: Callable[[Anatomy, Batch, int | None], Recording]

    @property
    def intervention(self) -> str:
        return "hook" if self.recorder is hook.HookRecording else "replay"

    @property
    def is_one_token(self) -> bool:
        """Whether this is causal token replay, where resuming a variant runs just one token through the later blocks."""
        return self.recorder is CausalRecording

    @property
    def device(self) -> torch.device:
        return self.anatomy.model.device

    @torch.no_grad()
    def record(self, batch: Batch, first_layer: int | None) -> Recording:
        """The recording can be resumed from `first_layer` or later. With None, it only has the activations."""
        numbers = batch.input_ids.numel() * self.anatomy.config.hidden_size
        if self.device.type == "cpu" and numbers >= _LARGE_PASS:
            give_back()
        with kernels.precision("float32"):
            return self.recorder(self.anatomy, batch, first_layer)


def freeze(model: Any, *site_kinds: str) -> Anatomy:
    model.eval().requires_grad_(False)
    model.config.use_cache = model.config.get_text_config().use_cache = False
    return dissect(model, *site_kinds)


@torch.no_grad()
def prepare(model: Any, kind: str, examples: Batch, *site_kinds: str) -> Network:
    """Chooses how to intervene in this model: token replay or tails, else block replay, else the plain hook.

    A kind of replay is chosen only if it gives the plain hook's output on the shortest and the longest example.
    """
    anatomy = freeze(model, *site_kinds)
    by_length = examples.attention_mask.sum(1).argsort(stable=True)
    probe = examples.at_target_alone().take(by_length[[0, -1]], model.device)
    site_checks.require_meaning(anatomy, probe.input_ids[1:, :4])
    reference = hook.HookRecording(anatomy, probe)
    head = fastest_head(anatomy, probe, reference.final)
    # Whether some answer or foil has several tokens.
    has_spans = examples.candidates is not None and examples.measured is not None
    if examples.changed is not None:
        if has_spans:
            probe = examples.take(by_length[[0, -1]], model.device)
        else:
            tokens = probe.attention_mask.bool()
            probe = replace(probe, changed=tokens, measured=None if examples.measured is None else tokens)
        reference = hook.HookRecording(anatomy, probe)
    # Each of a few sites alone, and then all of them at once.
    changes = [{site: _trial_variants(reference.activations[site])} for site in trial_sites(anatomy)]
    changes.append({site: variants for change in changes for site, variants in change.items()})
    trials = [(change, reference.resume(change)) for change in changes]
    kernels.adopt(model)

    def agrees(network: Network) -> bool:
        return holds(lambda: _replay_agrees(network.record(probe, 0), reference, trials))

    if examples.changed is None or (has_spans and _can_run_tails(anatomy, examples)):
        with attention.take_over(model) as undo:
            if agrees(
                network := Network(anatomy, head, kind, tails.TailRecording if has_spans else _REPLAYS[kind])
            ):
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


def _can_run_tails(anatomy: Anatomy, examples: Batch) -> bool:
    """Whether tails can run on every split.

    Other splits may have longer examples, so this checks the full padded length.
    """
    full_length = replace(examples, attention_mask=torch.ones_like(examples.attention_mask), subtree_end=None)
    return tails.can_run(anatomy, full_length)


def fastest_head(anatomy: Anatomy, probe: Batch, final: Tensor) -> Head:
    """The fastest head that gives the model's own logits."""
    heads: list[Head] = []

    def agrees(make: Callable[[Anatomy], Head]) -> bool:
        heads.append(make(anatomy))
        ours, theirs = heads[-1].logits(final), hook.logits(anatomy, probe)
        return close(ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True))

    for make in (linear_head, partial(whole_model_head, skips_blocks=True)):
        if holds(partial(agrees, make)):
            return heads[-1]
    return whole_model_head(anatomy)


@torch.no_grad()
def place_rounded(model: Any, where: placement.Placement, examples: Batch) -> float:
    """Moves a freshly loaded model to its devices and rounds its weights.

    Returns the mean KL between the predictions before and after rounding, on the first few examples.
    """

    def log_probabilities() -> Tensor:
        pieces = tables.pieces(min(len(examples), _ROUNDING_EXAMPLES), _ROUNDING_BATCH)
        logits = [hook.logits(anatomy, at_target.take(rows, where.device)) for rows in pieces]
        return torch.cat(logits).double().log_softmax(-1)

    at_target = fitted_to(model, examples).at_target_alone()
    placement.place_all_but_matrices(model, where)
    anatomy = freeze(model, "residual")
    log_p = log_probabilities()
    placement.place_matrices(model, where)
    kl = (log_p.exp() * (log_p - log_probabilities())).sum(-1).mean()
    return float(require_finite(kl, "the model's output").clamp_min(0))


def fitted_to(model: Any, examples: Batch) -> Batch:
    """The examples, checked against the model's vocabulary. A pad token that the model lacks becomes id 0: it is never read."""
    vocabulary, ids = model.get_input_embeddings().weight.shape[0], examples.input_ids
    ids = torch.where((examples.attention_mask == 0) & (ids >= vocabulary), 0, ids)
    largest = max(
        int(tokens.max())
        for tokens in (ids, examples.gold, examples.foil, examples.candidates, examples.counterfactual_ids)
        if tokens is not None
    )
    if largest >= vocabulary:
        raise EngineError(
            f"The tokenizer gives the id {largest}, but the model has {vocabulary} tokens. "
            "Set `tokenizer` to the one that the model was trained with."
        )
    return replace(examples, input_ids=ids)


def trial_sites(anatomy: Anatomy) -> list[Site]:
    """The sites on which fast paths are checked: those of the first, the middle and the last block."""
    present = sorted({site.layer for site in anatomy.sites})
    layers = present[0], present[len(present) // 2], present[-1]
    return [site for site in anatomy.sites if site.layer in layers]


def _trial_variants(activations: Tensor) -> Tensor:
    """Two large changes: the examples' activations swapped, and each one's coordinates rotated and doubled."""
    return torch.stack([activations.flip(0), activations.roll(1, -1) * 2], 1)


def _replay_agrees(
    replay: Recording, reference: Recording, trials: list[tuple[dict[Site, Tensor], Tensor]]
) -> bool:
    return all(
        close(replay.activations[site], values) for site, values in reference.activations.items()
    ) and all(close(replay.resume(change), expected) for change, expected in trials)


def close(ours: Tensor, theirs: Tensor) -> bool:
    """Whether each vector of `ours` is within 0.1% of the length of its partner in `theirs`. NaN is never close."""
    return ours.shape == theirs.shape and bool(
        ((ours - theirs).norm(dim=-1) <= 1e-3 * theirs.norm(dim=-1)).all()
    )


def holds(check: Callable[[], bool]) -> bool:
    """The result of `check`, or False if it raises: an unknown architecture may break a fast path in any way."""
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("A fast path raised %r", error)
        return False
