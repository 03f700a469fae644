"""`cdtrack db`: the database itself."""

import click

from cdtrack.cli.group import main


@main.group()
def db() -> None:
    """Set up and reach the database."""


@db.command()
def upgrade() -> None:
    """Create the schema, or migrate it to this version's."""
    from cdtrack.db import connection, migrate

    url = connection.team_url()
    engine = connection.open_engine(url) if url else connection.connect()
    migrate.upgrade(engine)
    click.echo(f"The database is at schema {migrate.current(engine)}.", err=True)


@db.command()
def url() -> None:
    """Print a URL for psql, without any password."""
    from cdtrack.db import connection, local

    if (address := connection.team_url()) is None:
        connection.connect()
        address = local.start()
    click.echo(connection.shown(address))


@db.command()
def stop() -> None:
    """Stop the local server. The next command starts it again."""
    from cdtrack.db import local

    click.echo("Stopped the local server." if local.stop() else "The local server is not running.", err=True)


@db.command()
@click.argument("uri", required=False)
def mlflow(uri: str | None) -> None:
    """Print the MLflow store that workers write to, or change it. Earlier artifacts stay where they are."""
    from cdtrack import artifacts
    from cdtrack.db import stores
    from cdtrack.db.connection import connect

    engine = connect()
    if uri:
        store = stores.address(uri)
        artifacts.Store(store if store.sqlite_file else stores.Address(uri, store.host)).prepare()
        with engine.begin() as connection:
            stores.record(connection, store)
    with engine.connect() as connection:
        recorded = stores.history(connection)
    if recorded:
        click.echo(recorded[0].uri)
    else:
        click.echo("No store is recorded yet. The first `cdtrack enqueue` records one.", err=True)
