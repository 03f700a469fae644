"""Two reference numbers for a task's cells of concepts: their site's direct effect, and the empty circuit's score.

Without these, a site whose loss later layers make up for would seem to do nothing, and a site could be credited
with what the embeddings do by themselves.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cdtrack_runner.engine import ablations
from cdtrack_runner.engine.cells import Outcome
from cdtrack_runner.engine.circuits import faithfulness
from cdtrack_runner.engine.circuits.components import MLP, Components, Part
from cdtrack_runner.engine.circuits.subject import CircuitSubject
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.evaluation import intervals
from cdtrack_runner.engine.examples import SPLITS
from cdtrack_runner.engine.intervention import hook, layouts
from cdtrack_runner.engine.metrics import Score
from cdtrack_runner.engine.model.hooks import hidden
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

log = logging.getLogger(__name__)


class _OnTest(NamedTuple):
    empty: faithfulness.RowScores | None
    direct_effects: dict[Site, Tensor]  # each (n,)


def added_to(outcome: Outcome, subject: Subject, seed: int) -> Outcome:
    """The outcome with these measures too, if it is of a task."""
    test, site = subject.splits["test"].examples, outcome.cell.site
    if not test.is_task:
        return outcome
    effects = _on_test(subject).direct_effects.get(site)
    resampled = None if effects is None else intervals.resampled_means(effects, test.document, seed)
    return replace(
        outcome,
        measures=outcome.measures | measures(subject, site),
        resamples=outcome.resamples | {"direct_resamples": resampled},
    )


def measures(subject: Subject, site: Site) -> dict[str, float | None]:
    empty, direct_effects = _on_test(subject)
    return {
        "direct_effect": float(direct_effects[site].mean()) if site in direct_effects else None,
        "logit_diff_empty": float(empty.score.mean()) if empty else None,
        "task_accuracy_empty": empty.accuracy if empty else None,
    }


def _on_test(subject: Subject) -> _OnTest:
    """For all of the subject's sites at once."""

    def compute() -> _OnTest:
        model, examples = (
            subject.network.anatomy.model,
            {name: subject.splits[name].examples for name in SPLITS},
        )
        try:
            whole = CircuitSubject(
                model,
                subject.network.kind,
                examples,
                subject.ablation,
                0,
                subject.progress,
                only_hook=True,
                head=subject.head,
            )
            whole.tokens_at_once = subject.chunker.limits.examples * examples["test"].input_ids.shape[1]
            none = torch.zeros(1, len(whole.components), dtype=torch.bool)
            (empty,) = faithfulness.outcomes(whole, whole.splits["test"], none)
        except EngineError as error:
            log.info("The empty circuit and the direct effects are left out. %s", error)
            return _OnTest(None, {})
        return _OnTest(empty, _direct_effects(subject, whole.components) if whole.has_direct_effects else {})

    return subject.once("whole model", compute)


@torch.no_grad()
def _direct_effects(subject: Subject, components: Components) -> dict[Site, Tensor]:
    """No head or MLP is run again: each gives what it gave on the clean pass, but for the change at the site."""
    anatomy, sites = (
        subject.network.anatomy,
        sorted(site for site in subject.sites if site.kind != "residual"),
    )
    if not sites:
        return {}
    ablation, score, falls = ablations.baseline(subject, *sites), Score(subject), []
    for chunk in subject.chunker.chunks(subject.splits["test"]):
        tokens = layouts.plain(chunk.batch())
        with components.recorded() as recorded:
            finals = [hook.final(anatomy, tokens)]
        clean = {part: hidden(output) for part, output in recorded.items()}
        for site in sites:
            part = _part_of(components, site)
            change = ablation.values(site, "test", chunk.changed_rows) - subject.clean.at_chunk(site, chunk)
            changed = tokens.with_changed(clean[part], tokens.at_changed(clean[part]) + change)
            with components.giving(recorded, clean | {part: changed}):
                finals.append(hook.final(anatomy, tokens))
        scores = score(torch.stack(finals, 1), chunk).double().cpu()
        falls.append(scores[:, :1] - scores[:, 1:])
    return dict(zip(sites, torch.cat(falls).unbind(1), strict=True))


def _part_of(components: Components, site: Site) -> Part:
    """A block's attention is its first part."""
    return next(
        part
        for part in components.parts
        if part.layer == site.layer and (part.site == MLP) == (site.kind == MLP)
    )
