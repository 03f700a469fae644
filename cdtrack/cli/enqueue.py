"""`cdtrack enqueue`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cdtrack.cli.group import main

if TYPE_CHECKING:
    from cdtrack.study.enqueue import Summary


@main.command()
@click.argument("study_file", metavar="STUDY.toml", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Check the study and show what would be added.")
@click.option(
    "--replace", is_flag=True, help="Take over the name, though its owner, data or mask settings differ."
)
def enqueue(study_file: Path, dry_run: bool, replace: bool) -> None:
    """Check a study and add its missing cells."""
    from cdtrack.db.connection import connect
    from cdtrack.study import enqueue, spec

    # A mistake in the file should not have to wait for a database.
    spec.load(study_file)
    summary = enqueue.enqueue(connect(), study_file, dry_run=dry_run, replace=replace)
    _show_grid(summary)
    click.echo(sentence(summary, dry_run))


def sentence(summary: "Summary", dry_run: bool = False) -> str:
    parts = [
        f"{summary.added:,} {'would be added' if dry_run else 'added'}",
        f"{summary.done:,} already done",
    ]
    parts += [f"{summary.failed:,} failed (`cdtrack retry` runs them again)"] if summary.failed else []
    dropped = f" {summary.dropped:,} earlier cells {'would leave' if dry_run else 'left'} the grid; no result is deleted."
    return f"{summary.study} has {summary.cells:,} cells: {', '.join(parts)}." + (
        dropped if summary.dropped else ""
    )


def _show_grid(summary: "Summary") -> None:
    from rich.filesize import decimal

    from cdtrack.cli import output

    def abridged(labels: list[str]) -> str:
        return ", ".join(
            labels if len(labels) <= 4 else [*labels[:2], "...", f"{labels[-1]} ({len(labels)})"]
        )

    rows = [
        (
            *(
                model.name,
                model.kind,
                abridged(model.checkpoints),
                ", ".join(map(str, model.layers)),
                model.cells,
            ),
            "unknown" if model.download is None else decimal(model.download) if model.download else "none",
        )
        for model in summary.models
    ]
    output.show(output.table(("model", "kind", "checkpoints", "layers", "cells", "download"), rows), "")
