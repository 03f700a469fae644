"""`cdtrack demo`."""

from pathlib import Path

import click

from cdtrack.cli.compute import DEVICE, connect_to_work
from cdtrack.cli.group import main
from cdtrack.cli.trace import tell, work_through
from cdtrack.domain.extras import require_worker

_REPORT = Path("demo-report.html")
_MOST_WORKERS = 4
# One layer of a checkpoint, so that the workers end together.
_GROUP = 24
_QUERY = """
    SELECT objective, count(*) AS cells,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY soft_occupancy) AS soft_occupancy,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl) AS kl,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_mean) AS kl_mean,
           percentile_cont(0.5) WITHIN GROUP (ORDER BY kl_recovered) AS kl_recovered
    FROM cell_results WHERE study = %s AND task IS NULL AND retracted IS NULL GROUP BY objective ORDER BY soft_occupancy DESC"""


@main.command()
@DEVICE
@click.option(
    "--quick", is_flag=True, help="A far smaller model and grid, to check an installation in seconds."
)
def demo(device: str | None, quick: bool) -> None:
    """Train a tiny model that learns subject-verb agreement, trace that as the study `demo`, and write demo-report.html."""
    require_worker()
    from cdtrack.cli import output
    from cdtrack.cli.enqueue import sentence
    from cdtrack.db import query
    from cdtrack.launch.supervisor import Supervisor
    from cdtrack.study.enqueue import enqueue

    database = connect_to_work()
    from cdtrack_runner import demo
    from cdtrack_runner.worker.device import choose, side_by_side
    from cdtrack_runner.worker.loop import Options

    # A model this small keeps several workers busier than one worker's threads.
    workers = min(side_by_side(choose(device)), 1 if quick else _MOST_WORKERS)
    summary = enqueue(database, demo.prepare(demo.QUICK if quick else demo.FULL))
    click.echo(sentence(summary), err=True)
    arguments = [
        "--device",
        "cpu",
        "--study",
        summary.study,
        "--drain",
        "--quiet",
        "--group-size",
        str(_GROUP),
    ]
    others = {
        f"worker {number}": arguments for number in range(2, workers + 1) if summary.done < summary.cells
    }
    with Supervisor(others).in_background():
        is_whole = work_through(database, Options(device, summary.study, drain=True, group_size=_GROUP))
    medians = query.run(database, _QUERY, [summary.study])
    output.show(
        output.heading("The paper's protocol on plain text: medians by objective, from cell_results"),
        output.table(medians.columns, medians.rows),
    )
    tell(database, summary.study, _REPORT, is_whole)
