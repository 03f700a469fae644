"""`cdtrack ui`."""

import os
import sys

import click

from cdtrack.cli.group import main


@main.command()
@click.option("--port", type=click.IntRange(1, 65535), default=5000, show_default=True)
def ui(port: int) -> None:
    """Open MLflow's UI: the team's server, or one on this machine for the local store."""
    import webbrowser

    from cdtrack import artifacts
    from cdtrack.db import stores
    from cdtrack.db.connection import connect

    with connect().connect() as connection:
        store = stores.for_writing(connection)
    if not store.host:
        url = stores.address(store.uri).uri
        click.echo(url)
        webbrowser.open(url)
        return
    artifacts.Store(store).prepare()
    click.echo(f"http://127.0.0.1:{port}")
    click.echo("Starting MLflow there. Ctrl-C stops it.", err=True)
    os.execve(sys.executable, *artifacts.ui_command(store, port))
