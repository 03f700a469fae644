"""`cdtrack init`."""

import shlex
from importlib import resources
from pathlib import Path

import click

from cdtrack.cli.group import main
from cdtrack.domain.errors import CdtrackError


@main.command()
@click.argument("file", metavar="[STUDY.toml]", type=click.Path(path_type=Path), default="study.toml")
def init(file: Path) -> None:
    """Write a commented study file to start from."""
    template = resources.files("cdtrack.study").joinpath("template.toml").read_bytes()
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("xb") as stream:
            stream.write(template)
    except FileExistsError:
        raise CdtrackError(
            f"{file} exists. Give another file name, as in `cdtrack init other.toml`."
        ) from None
    click.echo(f"Wrote {file}. Edit it, then run: cdtrack enqueue --dry-run {shlex.quote(str(file))}")
