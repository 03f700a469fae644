"""Time every view on synthetic results: the paper's size, and ten times that as one study and as ten.

Run from the repository's root as `python -m benchmarks.views`. It uses a private server with PostgreSQL's
default settings, needs about 3 GB of disk and 4 GB of memory, and exits 1 if a target is missed.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import sqlalchemy as sa

from cdtrack.db import connection, local, migrate, query
from tests import synthetic

DATABASES = {
    "paper": (synthetic.PAPER,),
    "tenfold": (synthetic.TENFOLD,),
    "ten_studies": synthetic.TEN_STUDIES,
}
OVER_CONCEPTS = {
    "concept_results",
    "cell_gate_signal",
    "gate_enrichment",
    "effective_concepts",
    "paper_comparison",
}
SECONDS_OVER_CELLS, SECONDS_OVER_CONCEPTS = 1, 3
GROWTH = 12
# Among others, a study's results are looked up by index, and alone they are scanned: a few milliseconds apart.
NEIGHBOURS, LOOKUP_SECONDS = 1.5, 0.005

VIEWS = """
    SELECT table_name FROM information_schema.columns
    WHERE table_schema = 'cdtrack' AND column_name = 'study' ORDER BY table_name
"""


def prepare(server: sa.URL, name: str) -> sa.Engine:
    admin = connection.open_engine(server).execution_options(isolation_level="AUTOCOMMIT")
    if not query.run(admin, "SELECT 1 FROM pg_database WHERE datname = %s", [name]).rows:
        with admin.connect() as open_:
            open_.exec_driver_sql(f"CREATE DATABASE {name}")
    engine = connection.open_engine(server.set(database=name))
    migrate.upgrade(engine)
    loaded = {row[0] for row in query.run(engine, "SELECT name FROM studies").rows}
    for study in DATABASES[name]:
        if study.name not in loaded:
            click.echo(f"Loading {study.name}", err=True)
            synthetic.load(engine, study, checked=False)
    # Now, or autovacuum would do it during the timings.
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as open_:
        open_.exec_driver_sql("VACUUM ANALYZE")
    return engine


def seconds(engine: sa.Engine, view: str, study: str | None) -> float:
    """From sending the query to having received every row, before Python decodes them."""
    where = f" WHERE study = '{study}'" if study else ""
    with engine.connect() as open_:
        start = time.perf_counter()
        open_.exec_driver_sql(f"SELECT * FROM cdtrack.{view}{where}")
        return time.perf_counter() - start


def measure(engines: dict[str, sa.Engine], view: str, repeats: int) -> list[float]:
    cases = [
        (engines["paper"], synthetic.PAPER.name),
        (engines["tenfold"], synthetic.TENFOLD.name),
        (engines["ten_studies"], None),
        (engines["ten_studies"], synthetic.TEN_STUDIES[4].name),
    ]
    # Interleaved, so that a busy moment on the machine does not fall on one case alone.
    rounds = [[seconds(engine, view, study) for engine, study in cases] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


@click.command(help=__doc__)
@click.argument("views", nargs=-1)
@click.option("--repeats", default=5, type=click.IntRange(1), help="The best of this many runs counts.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the databases here, for the next run.")
def main(views: tuple[str, ...], repeats: int, keep: Path | None) -> None:
    with ExitStack() as stack:
        os.environ["CDTRACK_HOME"] = str(keep or stack.enter_context(tempfile.TemporaryDirectory()))
        server = local.start()
        stack.callback(local.stop)
        engines = {name: prepare(server, name) for name in DATABASES}
        version = query.run(engines["paper"], "SHOW server_version").rows[0][0]
        click.echo(
            "| View | Paper's size, ms | 10× as one study | 10× as ten, all read | One of the ten | Missed |"
        )
        click.echo("|---|--:|--:|--:|--:|---|")
        missed = False
        for view in views or [row[0] for row in query.run(engines["paper"], VIEWS).rows]:
            base, one, ten, among = measure(engines, view, repeats)
            misses = {
                "time": base > (SECONDS_OVER_CONCEPTS if view in OVER_CONCEPTS else SECONDS_OVER_CELLS),
                "growth": max(one, ten) > GROWTH * base,
                "neighbours": among > NEIGHBOURS * base + LOOKUP_SECONDS,
            }
            missed |= any(misses.values())
            ratios = " | ".join(f"{other / base:.1f}×" for other in (one, ten, among))
            names = ", ".join(name for name, miss in misses.items() if miss)
            click.echo(f"| `{view}` | {base * 1000:,.0f} | {ratios} | {names} |")
        click.echo(f"\nPostgreSQL {version}, {os.cpu_count()} cores, load {os.getloadavg()[1]:.1f}.")
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
