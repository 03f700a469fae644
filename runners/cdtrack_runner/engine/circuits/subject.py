"""A checkpoint reading a task, made ready for circuits by the fastest pass that agrees with the plain hook."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.circuits.components import Components
from cdtrack_runner.engine.circuits.passes import HookedPass, ReplayedPass, TailPass, Values
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import COUNTERFACTUAL, MEAN, Batch, Examples
from cdtrack_runner.engine.intervention import attention, memory, network, tails
from cdtrack_runner.engine.model import site_checks
from cdtrack_runner.engine.model.head import Head
from cdtrack_runner.engine.model.hooks import with_entering
from cdtrack_runner.engine.progress import Progress
from cdtrack_runner.engine.scoring import Scorer

log = logging.getLogger(__name__)

# Rows' scores under several variants, (n, m), from a pass over those rows and their scorer.
Measure = Callable[[HookedPass, Scorer], Tensor]


class CircuitSubject:
    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        kind: str,
        examples: Examples,
        ablation: str,
        memory_bytes: int,
        progress: Progress = lambda *_: None,
        only_hook: bool = False,
        head: Head | None = None,
    ) -> None:
        """The paper's rule, in which a closed gate gives zero, is not for circuits: the mean stands in for it.

        `head` is for a caller that has one already, since it holds a copy of the unembedding.
        """
        self.splits = {name: network.fitted_to(model, batch) for name, batch in examples.items()}
        self.kind, self.progress, self.device = kind, progress, model.device
        self.ablation = COUNTERFACTUAL if ablation == COUNTERFACTUAL else MEAN
        self.anatomy = network.freeze(model, "residual")
        self.components = Components(self.anatomy)
        self.tokens_at_once = memory.tokens_with_gradient(model, memory_bytes)

        train = self.splits["train"]
        probe = train.take(train.attention_mask.sum(1).argsort(stable=True)[[0, -1]], self.device)
        site_checks.require_whole_blocks(self.anatomy, probe.input_ids[1:, :4])
        reference = HookedPass(self.anatomy, self.components, probe.at_target_alone(), None)
        self._head = head or network.fastest_head(self.anatomy, reference.batch, reference.clean[1])
        self.has_direct_effects = self._only_adds(reference)
        self._pass = HookedPass if only_hook else self._fastest_pass(probe)

    @property
    def intervention(self) -> str:
        return "hook" if self._pass is HookedPass else "replay"

    def shrink(self) -> bool:
        """After running out of memory: compute less at once. False if that is not possible."""
        self.tokens_at_once //= 2
        return self.tokens_at_once > 0

    def passes(
        self, batch: Batch, ablation: str | None = None, only_scored: bool = False
    ) -> Iterator[tuple[Tensor, HookedPass, Scorer]]:
        """The batch in pieces of like length, each with the numbers of its rows. By default under the task's ablation.

        With `only_scored`, components are ablated only at the positions that predict a scored token.
        """
        ablation = ablation or self.ablation
        return self._passes(batch, self.means if ablation == MEAN else None, only_scored)

    @torch.no_grad()
    def table(
        self,
        stage: str,
        batch: Batch,
        measure: Measure,
        ablation: str | None = None,
        only_scored: bool = False,
    ) -> Tensor:
        """What `measure` gives for each of the batch's rows, in float64 on the CPU."""
        numbers: list[Tensor] = []
        values = []
        for rows, run, scorer in self.passes(batch, ablation, only_scored):
            self.progress(stage, sum(map(len, numbers)), len(batch))
            numbers.append(rows)
            values.append(measure(run, scorer).double().cpu())
        return require_finite(torch.cat(values)[torch.cat(numbers).argsort()], "the model's output")

    @property
    def means(self) -> Values:
        """Each part's mean values over the train tokens."""
        return self._train[0]

    @property
    def train_scores(self) -> Tensor:
        """(n,): each train row's clean score."""
        return self._train[1]

    @cached_property
    @torch.no_grad()
    def _train(self) -> tuple[Values, Tensor]:
        train, count, done = self.splits["train"], 0, 0
        sums: dict[Any, Any] = dict.fromkeys(self.components.parts, 0)
        scores = torch.zeros(len(train), dtype=torch.float64)
        # The plain hook, since replay leaves out the last MLP at most tokens.
        for rows, run, scorer in self._passes(train, {}, False, HookedPass):
            self.progress("reading train", done, len(train))
            values, final = run.clean
            for part, own in values.items():
                sums[part] = sums[part] + run.tokens.at_changed(own).double().sum(0)
            scores[rows] = scorer.score(final[:, None])[:, 0].double().cpu()
            count, done = count + int(run.batch.is_changed().sum()), done + len(rows)
        means = {part: (total / max(1, count)).to(final) for part, total in sums.items()}
        return means, require_finite(scores, "the model's output")

    def _passes(
        self,
        batch: Batch,
        means: Values | None,
        only_scored: bool,
        pass_class: type[HookedPass] | None = None,
    ) -> Iterator[tuple[Tensor, HookedPass, Scorer]]:
        pass_class, lengths = pass_class or self._pass, batch.attention_mask.sum(1)
        if pass_class is not TailPass and batch.subtree_end is not None:
            # Each path of a tree is then a sequence of its own.
            leaves = (batch.subtree_end == torch.arange(batch.input_ids.shape[1]) + 1).sum(1)
            lengths = leaves * (batch.depths().amax(1) + 1)
        size = max(1, self.tokens_at_once // int(lengths.max()))
        for rows in lengths.argsort(stable=True).split(size):
            piece = self._with_changed(batch.take(rows, self.device), means is not None, only_scored)
            yield rows, pass_class(self.anatomy, self.components, piece, means), Scorer(self._head, piece)

    def _with_changed(self, batch: Batch, is_mean: bool, only_scored: bool) -> Batch:
        changed = batch.is_measured().clone() if only_scored else batch.attention_mask.bool()
        if is_mean and self.kind == "causal":
            # The first position is left alone: its activation is far larger than the others.
            changed[:, 0] = False
        return replace(batch, changed=changed)

    def _only_adds(self, run: HookedPass) -> bool:
        """Whether each block gives its input plus something, as a post-norm block does not."""
        values, final = run.clean
        shift = torch.linspace(-1, 2, final.shape[1]).to(final) * final.square().mean().sqrt()

        def shifted(_block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return with_entering((args[0] if args else kwargs["hidden_states"]) + shift, args, kwargs)

        with self.anatomy.blocks[0].register_forward_pre_hook(shifted, with_kwargs=True):
            return network.close(run.frozen(values), final + shift)

    def _fastest_pass(self, probe: Batch) -> type[HookedPass]:
        expected = self._trials(HookedPass, probe)
        kernels.adopt(self.anatomy.model)

        def agrees(pass_class: type[HookedPass]) -> bool:
            return network.holds(lambda: network.close(self._trials(pass_class, probe), expected))

        # The probe needs tokens before its target, or a model that mixes tokens outside attention could agree.
        is_within_windows = all(tails.can_run(self.anatomy, batch) for batch in self.splits.values())
        if self.kind == "causal" and is_within_windows and probe.position.any():
            with attention.take_over(self.anatomy.model) as undo:
                if agrees(TailPass):
                    undo.pop_all()
                    return TailPass
        if agrees(ReplayedPass):
            return ReplayedPass
        # Where the model itself gives NaN, its cells fail with that cause.
        if expected.isfinite().all():
            model_type = self.anatomy.model.config.model_type
            log.warning(
                "Replay does not match the plain hook on this %s model. Using the hook, which is slower.",
                model_type,
            )
        return HookedPass

    def _trials(self, pass_class: type[HookedPass], probe: Batch) -> Tensor:
        """Outputs under a circuit, and with a few components ablated alone: everywhere, and at the scored positions."""
        parts, middle = self.components.parts, len(self.components.parts) // 2
        gates = torch.linspace(0, 1, len(self.components), device=self.device)
        probe, finals = (
            replace(probe, counterfactual_ids=probe.input_ids[:, :1].expand_as(probe.input_ids)),
            [],
        )
        for only_scored in (False, True):
            run = pass_class(
                self.anatomy, self.components, self._with_changed(probe, False, only_scored), None
            )
            finals.append(run.gated(gates))
            for part in (parts[0], parts[-1]) if only_scored else parts[max(0, middle - 1) : middle + 1]:
                finals.append(run.alone(part.gates[-1]))
                finals += [run.direct(part.gates[-1])] if self.has_direct_effects else []
        return torch.stack(finals)
