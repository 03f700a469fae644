"""The `cdtrack` command. Each command imports what it needs when it runs, so that all start quickly."""

import logging
import os
from typing import Any

import click

from cdtrack.cli import compute, db, enqueue, export, query, report, status, ui
from cdtrack.errors import CdtrackError, first_line, scrub


class _Commands(click.Group):
    """Turns a user's mistake into one message and a non-zero exit."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CdtrackError as error:
            raise click.ClickException(scrub(str(error))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(scrub(str(error))) from None
        except Exception as error:
            raise _explained(error) from None


def _explained(error: Exception) -> Exception:
    import psycopg

    cause = getattr(error, "orig", error)
    if isinstance(cause, psycopg.errors.InsufficientPrivilege):
        return click.ClickException(
            f"The database refused: {first_line(cause)}. Ask its owner for the rights (`cdtrack db grant`)."
        )
    if isinstance(cause, psycopg.OperationalError):
        return click.ClickException(f"The database stopped answering: {first_line(cause)}. Try again.")
    return error


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + scrub(record.getMessage()), err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cdtrack")
def main() -> None:
    """Track when a language model's concepts become sufficient during training."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for name in ("cdtrack", "cdtrack_runner"):
        logger = logging.getLogger(name)
        logger.handlers = [_Messages()]
        logger.setLevel(logging.INFO)


for _command in (
    compute.demo,
    compute.verify,
    compute.work,
    enqueue.enqueue,
    query.show,
    query.sql,
    status.status,
    ui.ui,
    db.db,
    export.export,
    report.report,
):
    main.add_command(_command)
