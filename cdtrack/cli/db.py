"""`cdtrack db`: the database itself."""

import click


@click.group()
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
