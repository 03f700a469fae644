"""`cdtrack serve`."""

import click

from cdtrack.cli.group import main
from cdtrack.cli.report import threshold_options
from cdtrack.domain.thresholds import Thresholds


@main.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8050, show_default=True, help="0 takes any that is free."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The IPv4 address to listen on. It speaks plain HTTP.",
)
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="A further name to answer to, such as a proxy's. Repeatable.",
)
@threshold_options
def serve(port: int, host: str, hosts: tuple[str, ...], **thresholds: float) -> None:
    """Serve a live, read-only dashboard of the studies, their cells and their concepts.

    It prints its address, with a token that readers need. CDTRACK_TOKEN sets one that lasts.
    """
    from cdtrack.db.connection import connect
    from cdtrack.report import layout
    from cdtrack.server import access, app

    token, database = access.token(), connect()
    with access.listen(host, port) as listening:
        own = access.LOOPBACK if host == "0.0.0.0" else host
        dashboard = app.create(database, token, (own, *hosts), Thresholds(**thresholds))
        layout.vega()
        url, hint = access.announcement(f"http://{own}:{listening.getsockname()[1]}/", token)
        click.echo(url)
        click.echo(f"{hint}Ctrl-C stops the dashboard.", err=True)
        access.server(dashboard).run([listening])
