"""`cdtrack report`: a study's findings as one page."""

from pathlib import Path

import click

from cdtrack.cli.group import main


@main.command()
@click.argument("study")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE.html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page to write.",
)
def report(study: str, output: Path) -> None:
    """Write a study's findings as one page that works offline."""
    from cdtrack.db.connection import connect
    from cdtrack.report import page

    page.write(connect(), study, output)
    click.echo(f"Wrote {output}.", err=True)
