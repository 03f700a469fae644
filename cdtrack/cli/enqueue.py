"""`cdtrack enqueue`."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cdtrack.cli.group import main
from cdtrack.report.words import duration

if TYPE_CHECKING:
    from cdtrack.db.estimates import Estimate
    from cdtrack.study.enqueue import Summary
    from cdtrack.study.follow import Follower
    from cdtrack.study.spec import Study
    from cdtrack.study.tasks.summaries import TaskSummary

_MOST_TASKS_SHOWN = 6

REPLACE = click.option(
    "--replace", is_flag=True, help="Take over the name, though its owner, data or mask settings differ."
)
SET_ASIDE = click.option(
    "--set-aside",
    is_flag=True,
    help="Go on though results of deleted checkpoints leave the grid. The study keeps them, outside its statistics.",
)


@main.command()
@click.argument("study_file", metavar="STUDY.toml", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Check the study and show what would be added.")
@REPLACE
@SET_ASIDE
@click.option(
    "--follow",
    is_flag=True,
    help="Keep adding a training run's checkpoints as they are written. Ctrl-C ends the run and adds the transfer cells.",
)
@click.option(
    "--interval",
    type=click.FloatRange(0.01, 86400),
    default=2.0,
    show_default=True,
    metavar="SECONDS",
    help="How often --follow looks at the folder.",
)
def enqueue(
    study_file: Path, dry_run: bool, replace: bool, set_aside: bool, follow: bool, interval: float
) -> None:
    """Check a study and add its missing cells."""
    if follow and dry_run:
        raise click.UsageError("--follow writes to the database, so it cannot go with --dry-run.")
    # `datasets` would import torch, which takes seconds; and only small files are downloaded here.
    os.environ.setdefault("USE_TORCH", "0")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from cdtrack.db import warnings
    from cdtrack.db.connection import connect
    from cdtrack.study import enqueue, spec
    from cdtrack.study.follow import Follower

    # A mistake in the file should not have to wait for a database.
    study = spec.load(study_file)
    database = connect()
    if follow:
        summary = _follow(Follower(database, study_file, replace, set_aside), interval)
    else:
        summary = enqueue.enqueue(database, study_file, dry_run=dry_run, replace=replace, set_aside=set_aside)
    show_summary(study, summary, dry_run)
    if not dry_run:
        warnings.log_serious(database, [summary.study])


def show_summary(study: "Study", summary: "Summary", dry_run: bool, err: bool = False) -> None:
    from cdtrack.cli import output

    with redirect_stdout(sys.stderr if err else sys.stdout):
        _show_grid(study.with_first_defaults() if summary.has_first_defaults else study, summary)
        # Of a suite, the first few stand for all. Warnings have named every row that is left out.
        for task in summary.tasks[:_MOST_TASKS_SHOWN]:
            _show_task(task, with_rows=dry_run)
        if others := summary.tasks[_MOST_TASKS_SHOWN:]:
            used, rows = sum(task.in_curve for task in others), sum(task.rows for task in others)
            click.echo(f"\n{len(others):,} more tasks use {used:,} of their {rows:,} rows.")
        click.echo("\n" * bool(summary.tasks) + sentence(summary, dry_run))
        if summary.estimate and summary.memory:
            click.echo(f"{'Those' if summary.bound else 'The rest'} will take {_time(summary.estimate)}.")
            click.echo(f"A worker needs {output.memory(*summary.memory)}.")
        if summary.bound:
            cells, estimate = summary.bound
            click.echo(f"The search has at most {cells:,} cells in all, which would take {_time(estimate)}.")


def _time(estimate: "Estimate") -> str:
    workers = f"its {estimate.workers} workers" if estimate.workers > 1 else "one worker"
    return f"{workers} about {duration(estimate.seconds)}, going by {estimate.basis}"


def _follow(follower: "Follower", interval: float) -> "Summary":
    def show(summary: "Summary") -> None:
        if latest := ", ".join(f"{model.name} is at {model.checkpoints[-1]}" for model in summary.models):
            click.echo(f"{latest}. {sentence(summary)}", err=True)

    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise KeyboardInterrupt

    # Also needed because a shell script starts its background jobs deaf to this signal.
    signal.signal(signal.SIGINT, interrupt)
    try:
        click.echo("Following. When training has ended, press Ctrl-C to add the transfer cells.", err=True)
        follower.watch(interval, show)
    except BaseException:
        # A library may raise another error in place of the interrupt.
        if not interrupted:
            raise
        click.echo("\nEnding the run.", err=True)
    return follower.end(interval)


def sentence(summary: "Summary", dry_run: bool = False) -> str:
    parts = [
        f"{summary.added:,} {'would be added' if dry_run else 'added'}",
        f"{summary.done:,} already done",
    ]
    if summary.failed:
        parts.append(f"{summary.failed:,} failed (`cdtrack retry` runs them again)")
    if summary.held:
        parts.append(f"{summary.held:,} paused or cancelled (see `cdtrack resume`)")
    text = f"{summary.study} has {summary.cells:,} cells: {', '.join(parts)}."
    if summary.stages:
        text += " More will follow from their results."
    if summary.dropped:
        left = "would leave" if dry_run else "left"
        text += f" {summary.dropped:,} earlier cells {left} the grid; no result is deleted."
    if summary.set_aside:
        text += f" The study keeps {summary.set_aside:,} of them in the view set_aside_results."
    return text


def _abridged(labels: list[str]) -> str:
    return ", ".join(labels if len(labels) <= 4 else [*labels[:2], "...", f"{labels[-1]} ({len(labels)})"])


def _show_grid(study: "Study", summary: "Summary") -> None:
    from rich.filesize import decimal

    from cdtrack.cli import output
    from cdtrack.domain.plan import Condition

    def measured(model: str) -> list[str | None]:
        """What the model has a grid of concepts for."""
        return [name for name in study.measured if name is None or not study.searches_sites(model)]

    rows = [
        (
            model.name,
            model.kind,
            _abridged(model.checkpoints),
            ", ".join(map(str, model.layers)) if measured(model.name) else "searched" * bool(study.measured),
            model.cells,
            model.done,
            "unknown" if model.download is None else decimal(model.download) if model.download else "none",
        )
        for model in summary.models
    ]
    output.show(output.table(("model", "kind", "checkpoints", "layers", "cells", "done", "download"), rows))
    click.echo()
    if study.tasks:
        click.echo(f"Each task has the stages: {', '.join(study.task_stages)}.")
    for task in dict.fromkeys(
        "task" if name else None for model in study.models for name in measured(model.name)
    ):
        objectives = study.objectives_of(task)
        axes: dict[str, Sequence[object]] = {
            "methods": study.methods,
            "objectives": objectives,
            "penalties": study.penalties,
            "seeds": study.seeds,
        }
        listed = "; ".join(f"{name} {', '.join(map(str, values))}" for name, values in axes.items())
        which = ", on each task" if task else ", on the plain text" * bool(study.tasks)
        click.echo(f"At each checkpoint and layer{which}: {listed}.")
    for given in study.models:
        if given.conditions() != [Condition()]:
            ks = f"; K {', '.join(map(str, given.concepts))}" if isinstance(given.concepts, list) else ""
            click.echo(
                f"{given.name} has the sites {', '.join(given.each_site)}; positions {', '.join(given.positions)}{ks}."
            )
    for model in summary.models:
        if model.missed:
            click.echo(f"{model.name} missed {_abridged(model.missed)}: deleted before a worker read them.")


def _show_task(task: "TaskSummary", with_rows: bool) -> None:
    from cdtrack.cli import output
    from cdtrack.domain.tasks import CAUSES

    sizes = ", ".join(f"{size:,} {split}" for split, size in task.splits.items())
    used = f"{sum(task.splits.values()):,} of {task.rows:,} rows are used"
    lines = [
        f"{used}: {sizes}. The ablation is the {task.ablation}." if task.ablation else f"{used}.",
        *(
            f"Left out: {entry.rows:,} like {entry.example}, which {CAUSES[entry.cause]}."
            for entry in task.left_out
        ),
    ]
    if task.ablation == "zero":
        lines[0] = f"{used}: {sizes}. A closed gate gives zero."
    if task.ablation and task.in_curve > sum(task.splits.values()):
        lines.append(f"The curve has {task.in_curve:,}.")
    if with_rows:
        lines.append("As the model reads them, with | between tokens. Those after → are scored:")
        for row in task.shown:
            against = f" against {_candidates(row.foils)}" if row.foils else ""
            lines.append(f"  {_tokens(row.input)}  →  {_candidates(row.answers)}{against}")
            if row.counterfactual:
                lines.append(f"  {_tokens(row.counterfactual)}  (its counterfactual)")
    output.show(output.heading(f"{task.task}, for {task.model}"), *map(output.plain, lines))


def _tokens(texts: list[str]) -> str:
    return "|".join(text.replace("\n", "↵") for text in texts)


def _candidates(candidates: list[list[str]]) -> str:
    return _abridged([repr(_tokens(tokens)) for tokens in candidates])
