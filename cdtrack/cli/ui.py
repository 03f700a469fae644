"""`cdtrack ui`."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress

import click

from cdtrack.cli.group import main
from cdtrack.domain.errors import CdtrackError, scrub


@main.command()
@click.option(
    "--port", type=click.IntRange(1, 65535), default=5000, show_default=True, help="For a local store."
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def ui(port: int, no_browser: bool) -> None:
    """Open MLflow's UI: the team's server, or one on this machine for the local store."""
    import subprocess
    import tempfile

    from cdtrack.db import stores
    from cdtrack.db.connection import connect
    from cdtrack.domain.store import address
    from cdtrack.tracking import artifacts

    with connect().connect() as connection:
        store = stores.for_writing(connection)
    if not store.host:
        _open(address(store.uri).uri, no_browser)
        return
    if _is_taken(port):
        raise CdtrackError(f"Port {port} is taken. Choose another with --port.")
    click.echo("Starting MLflow. Ctrl-C stops it.", err=True)
    artifacts.Store(store).prepare()
    arguments, environment = artifacts.ui_command(store, port)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryFile("w+") as log:
        # In a group of its own, so that the processes that it starts can be stopped with it.
        server = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            while server.poll() is None and not _is_taken(port):
                time.sleep(0.2)
            if server.poll() is None:
                _open(f"http://127.0.0.1:{port}", no_browser)
            server.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
        log.seek(0)
        raise CdtrackError(f"MLflow stopped:\n{scrub(''.join(log.readlines()[-10:]).strip())}")


def _is_taken(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _open(url: str, no_browser: bool) -> None:
    import webbrowser

    click.echo(url)
    if not no_browser:
        webbrowser.open(url)
