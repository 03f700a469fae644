"""`cdtrack trace`, from runs and a task to findings, and `cdtrack findings`, which shows them again."""

import os
import shlex
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cdtrack.cli.compute import DEVICE, TRUST_CODE, TRUST_PICKLES, connect_to_work, run_worker
from cdtrack.cli.enqueue import REPLACE, SET_ASIDE, show_summary
from cdtrack.cli.group import main
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.extras import require_worker

if TYPE_CHECKING:
    import sqlalchemy as sa

    from cdtrack_runner.worker.loop import Options

_QUESTIONS = {"when": "When", "where": "Where", "what": "What", "order": "Order", "runs": "Runs"}


@main.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--task",
    "tasks",
    multiple=True,
    required=True,
    metavar="FILE|NAME",
    help="A file of rows, or a built-in task. Repeat it for several.",
)
@click.option("--name", help="Of the study, its file and its report.  [default: TASK-RUN]")
@click.option("--dry-run", is_flag=True, help="Write the study file, and show the most that it could take.")
@REPLACE
@SET_ASIDE
@DEVICE
@TRUST_CODE
@TRUST_PICKLES
def trace(
    runs: tuple[str, ...],
    tasks: tuple[str, ...],
    name: str | None,
    dry_run: bool,
    replace: bool,
    set_aside: bool,
    device: str | None,
    trust_remote_code: bool,
    trust_pickles: bool,
) -> None:
    """Find when a run learns a task, and which heads and concepts carry it.

    A RUN is a folder of checkpoints, or a name on the Hugging Face hub. Several are replicates. It writes NAME.toml and
    NAME.html. If it is stopped, the same command goes on.
    """
    require_worker()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from cdtrack.db.connection import connect
    from cdtrack.study import enqueue, spec, tracing

    path = tracing.study_file(runs, tasks, name)
    click.echo(f"The study is in {path}.", err=True)
    database = connect() if dry_run else connect_to_work()
    tracing.require_own_name(database, path)
    try:
        summary = enqueue.enqueue(database, path, dry_run=dry_run, replace=replace, set_aside=set_aside)
    except CdtrackError as error:
        raise CdtrackError(f"{error}\nThe study's keys are in {path}.") from None
    show_summary(spec.load(path), summary, dry_run, err=not dry_run)
    if not dry_run:
        from cdtrack_runner.worker.loop import Options

        click.echo(
            f"Meanwhile, `cdtrack findings {shlex.quote(summary.study)}` shows what is known so far.",
            err=True,
        )
        options = Options(
            device,
            summary.study,
            drain=True,
            trust_remote_code=trust_remote_code,
            trust_pickles=trust_pickles,
        )
        tell(database, summary.study, path.with_suffix(".html"), work_through(database, options))


def work_through(database: "sa.Engine", options: "Options") -> bool:
    """Runs a study to its end. False if cells are left."""
    from cdtrack_runner.worker.display import StageLines

    assert options.study
    return run_worker(database, options, StageLines(database, options.study))


def tell(database: "sa.Engine", study: str, report: Path, is_whole: bool) -> None:
    """Shows the study's findings, and writes its report."""
    from cdtrack.report import page

    _show_findings(database, study)
    page.write(database, study, report)
    click.echo(f"\nThe report is in {report}.")
    if not is_whole:
        raise CdtrackError(
            f"Some cells are not done: see above. `cdtrack retry {study}` runs failed ones again."
        )


@main.command()
@click.argument("study")
def findings(study: str) -> None:
    """What a study found of its tasks, in a few sentences."""
    from cdtrack.db.connection import connect

    if not _show_findings(connect(), study):
        raise CdtrackError(f"{study} has no task. `cdtrack report` tells what it found of its plain text.")


def _show_findings(database: "sa.Engine", study: str) -> bool:
    from rich.table import Table

    from cdtrack.cli import output
    from cdtrack.db import findings

    rows = findings.of_study(database, study)

    def title(row: "sa.Row") -> str:
        return f"{row.task}, over the runs" if row.question == "runs" else f"{row.task} in {row.model}"

    for heading, of_model in groupby(rows, title):
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        for question, answers in groupby(of_model, lambda row: row.question):
            table.add_row(_QUESTIONS[question], output.plain("\n".join(row.sentence for row in answers)))
        output.show(output.heading(heading), table)
    return bool(rows)
