"""`cdtrack status`."""

import time
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from cdtrack.cli.group import main

if TYPE_CHECKING:
    from rich.console import RenderableType

    from cdtrack.db.status import Status

_WATCH_SECONDS = 2


@main.command()
@click.argument("study", required=False)
@click.option("--watch", is_flag=True, help="Keep it up to date, until nothing is pending or running.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(study: str | None, watch: bool, as_json: bool) -> None:
    """Progress, time left, workers and failures."""
    from cdtrack.cli import output
    from cdtrack.db import status
    from cdtrack.db.connection import connect

    engine = connect()
    while True:
        now = status.status(engine, study)
        if as_json:
            output.echo_json(asdict(now))
        else:
            if watch:
                click.clear()
            output.show(*_overview(now), *problems(now))
        if not watch or not any(row["pending"] or row["running"] for row in now.studies):
            return
        time.sleep(_WATCH_SECONDS)


def _overview(now: "Status") -> list["RenderableType"]:
    from cdtrack.cli import output

    if not now.studies:
        return ["There are no studies yet. Add one with `cdtrack enqueue`, or try `cdtrack demo`."]
    studies = [dict(row) for row in now.studies]
    for row in studies:
        seconds = row.pop("seconds_left")
        row["time left"] = None if seconds is None else timedelta(seconds=round(seconds))
    parts: list[RenderableType] = [output.records(studies)]
    if now.workers:
        parts += [output.heading("Workers"), output.records(now.workers)]
    elif any(row["pending"] for row in studies):
        parts.append("\nNo worker is running. Start one with `cdtrack work`.")
    return parts


def problems(now: "Status") -> list["RenderableType"]:
    from cdtrack.cli import output

    parts: list[RenderableType] = []
    for title, rows in (("Failed", now.failures), ("Waiting", now.waiting)):
        parts += [output.heading(title), output.records(rows)] if rows else []
    return parts + [output.plain(f"\nWarning: {warning}") for warning in now.warnings]
