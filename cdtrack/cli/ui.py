"""`cdtrack ui`."""

import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from cdtrack.cli.group import main
from cdtrack.domain.errors import CdtrackError, scrub


@main.command()
@click.option(
    "--port", type=click.IntRange(1, 65535), default=5000, show_default=True, help="For a local store."
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def ui(port: int, no_browser: bool) -> None:
    """Open MLflow's UI: the team's server, or one on this machine for the local store.

    The local one asks for a token, which is in the address that it prints. CDTRACK_TOKEN sets one that lasts.
    """
    import subprocess
    import tempfile
    import threading
    import webbrowser

    from cdtrack.db import stores
    from cdtrack.db.connection import connect
    from cdtrack.domain.store import address
    from cdtrack.server import access, proxy
    from cdtrack.tracking import artifacts
    from cdtrack.tracking.ui import command

    with connect().connect() as connection:
        store = stores.for_writing(connection)
    if not store.host:
        click.echo(url := address(store.uri).uri)
        if not no_browser:
            webbrowser.open(url)
        return
    with ExitStack() as stack:
        token, listening = access.token(), stack.enter_context(access.listen(access.LOOPBACK, port))
        click.echo("Starting MLflow. Ctrl-C stops it.", err=True)
        artifacts.Store(store).prepare()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        # Only its owner can enter this folder, so all others must come through the guard.
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cdtrack-")))
        log, socket = stack.enter_context((private / "log").open("w+")), private / "socket"
        arguments, environment = command(store, socket)
        # In a group of its own, so that the processes that it starts can be stopped with it.
        mlflow = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            while mlflow.poll() is None and not proxy.answers(socket):
                time.sleep(0.2)
            if mlflow.poll() is None:
                server = access.server(access.Guard(proxy.to_socket(socket), token))

                def stop_with_mlflow() -> None:
                    mlflow.wait()
                    server.should_exit = True

                threading.Thread(target=stop_with_mlflow, daemon=True).start()
                root = f"http://{access.LOOPBACK}:{port}/"
                printed, hint = access.announcement(root, token)
                click.echo(printed)
                click.echo(hint, err=True, nl=bool(hint))
                if not no_browser:
                    # Through a file, since other users can read the browser's arguments.
                    (private / "open.html").write_text(
                        f'<meta http-equiv="refresh" content="0; url={root}?token={token}">'
                    )
                    threading.Thread(
                        target=webbrowser.open, args=[(private / "open.html").as_uri()], daemon=True
                    ).start()
                server.run([listening])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(mlflow.pid, signal.SIGTERM)
            mlflow.wait()
        log.seek(0)
        raise CdtrackError(f"MLflow stopped:\n{scrub(''.join(log.readlines()[-10:]).strip())}")
