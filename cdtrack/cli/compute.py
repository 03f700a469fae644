"""The commands that compute cells. They load the runner, and with it torch."""

import logging
import math
import sys
from typing import TYPE_CHECKING, Any

import click

from cdtrack.cli.group import main
from cdtrack.cli.query import CELL_ID
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.extras import require_worker

if TYPE_CHECKING:
    import sqlalchemy as sa

    from cdtrack_runner.worker.display import Display
    from cdtrack_runner.worker.loop import Options

DEVICE = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
TRUST_CODE = click.option(
    "--trust-remote-code", is_flag=True, help="Run the Python code that any study's model comes with."
)
TRUST_PICKLES = click.option(
    "--trust-pickles", is_flag=True, help="Load any study's pickled weights, even if they run code."
)


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("nan is not a number.", param, ctx)
        return number


@main.command()
@click.option(
    "--device",
    help="cpu, cuda or cuda:N; or cuda:0,1 for a model that is too large for one GPU.  [default: a GPU if there is one]",
)
@click.option("--study", help="Take only this study's cells.")
@click.option(
    "--drain", is_flag=True, help="Exit when nothing is left; with 1 if a cell failed or cannot run here."
)
@click.option("--max-cells", type=click.IntRange(1), help="Exit after taking this many cells.")
@click.option(
    "--group-size",
    type=click.IntRange(1, 192),
    default=192,
    show_default=True,
    help="The most cells to claim at once.",
)
@click.option(
    "--lease",
    type=_Number(1, 86400),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long after this worker falls silent others may take its cells.",
)
@click.option(
    "--memory",
    type=_Number(0, 1e6, min_open=True),
    metavar="GB",
    help="The device's memory to plan for.  [default: 90% of what is free on a GPU; on a CPU, 50% of what is free or of the job's limit]",
)
@click.option(
    "--disk",
    type=_Number(0, 1e6),
    default=50,
    show_default=True,
    metavar="GB",
    help="The space for downloaded checkpoints, which workers with one CDTRACK_HOME share.",
)
@click.option("--quiet", is_flag=True, help="Leave out the lines of progress.")
@TRUST_CODE
@TRUST_PICKLES
@click.option("--workers-on-device", type=click.IntRange(1), default=1, hidden=True)
def work(
    device: str | None,
    study: str | None,
    drain: bool,
    max_cells: int | None,
    group_size: int,
    lease: float,
    memory: float | None,
    disk: float,
    quiet: bool,
    trust_remote_code: bool,
    trust_pickles: bool,
    workers_on_device: int,
) -> None:
    """Claim cells and run them."""
    require_worker()
    if quiet:
        logging.getLogger("cdtrack_runner").setLevel(logging.WARNING)
    database = connect_to_work()
    from cdtrack_runner.worker.loop import Options

    room = math.ceil(memory * 1e9) if memory else None, int(disk * 1e9)
    is_whole = run_worker(
        database,
        Options(
            device,
            study,
            drain,
            max_cells,
            lease,
            *room,
            trust_remote_code,
            trust_pickles,
            group_size,
            workers_on_device,
        ),
    )
    if not is_whole:
        sys.exit(1)


def connect_to_work() -> "sa.Engine":
    """Connects to the database and, if MLflow's store is a SQLite file, starts the process that writes to it.

    Call it before importing torch, so that the two slow starts overlap.
    """
    from cdtrack.db import stores
    from cdtrack.db.connection import connect
    from cdtrack.tracking import client

    database = connect()
    with database.connect() as connection:
        client.start_ahead(stores.current(connection))
    return database


def run_worker(database: "sa.Engine", options: "Options", display: "Display | None" = None) -> bool:
    """False if it drained the queue, and cells have failed or cannot run here."""
    from cdtrack.cli import output
    from cdtrack.cli.status import problems
    from cdtrack.db.status import status
    from cdtrack_runner.worker import device, loop, signals, timings

    if device.has_gpu():
        # Its imports take a second, which a CPU worker is spared.
        from cdtrack_runner.analysis import proof

        proof.require(options.device)
    worked = loop.work(database, options, display)
    click.echo(f"This worker finished {worked.done:,} cells in {timings.summary(worked.seconds)}.", err=True)
    if worked.signal:
        signals.exit_after(worked.signal)
    if worked.drained:
        left = status(database, options.study)
        for row in left.studies:
            if counts := [
                f"{row[state]:,} {state}" for state in ("pending", "failed", "paused") if row[state]
            ]:
                click.echo(f"Left in {row['study']}: {', '.join(counts)}.", err=True)
        if left.failures or left.waiting:
            output.show(*problems(left), err=True)
            return False
        for warning in left.warnings:
            click.echo(f"Warning: {output.written(warning)}", err=True)
    return True


@main.command()
@CELL_ID
@DEVICE
@TRUST_CODE
@TRUST_PICKLES
def verify(cell_id: int, device: str | None, trust_remote_code: bool, trust_pickles: bool) -> None:
    """Measure a cell again with a plain forward hook; exit with 1 if it disagrees."""
    require_worker()
    from cdtrack.cli import output
    from cdtrack.db.connection import connect

    database = connect()
    from cdtrack_runner.engine.model.loading import Trust
    from cdtrack_runner.verify import verify

    checks = verify(database, cell_id, device, Trust(trust_remote_code, trust_pickles))
    rows = [
        (
            check.name,
            check.stored,
            check.again,
            check.difference,
            check.tolerance,
            "yes" if check.agrees else "NO",
        )
        for check in checks
    ]
    output.show(output.table(("measure", "stored", "plain hook", "difference", "tolerance", "agrees"), rows))
    if wrong := [check.name for check in checks if not check.agrees]:
        raise CdtrackError(
            f"Cell {cell_id} disagrees with the plain hook in {', '.join(wrong)}. Do not use its numbers."
        )
    click.echo(f"\nCell {cell_id} agrees with the plain hook.")
