"""`cdtrack export`: results as files."""

from pathlib import Path

import click


@click.group()
def export() -> None:
    """Write results to files."""


@export.command()
@click.argument("cell_id", metavar="ID", type=click.IntRange(0, 2**63 - 1))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path))
def cell(cell_id: int, output: Path) -> None:
    """Write one safetensors file, enough to check the cell without cdtrack."""
    from safetensors.numpy import save

    from cdtrack import cells
    from cdtrack.db.connection import connect

    exported = cells.export(connect(), cell_id)
    output.write_bytes(save(exported.tensors, exported.metadata))
    click.echo(f"Wrote {output}.", err=True)
