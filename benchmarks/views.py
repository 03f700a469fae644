"""Time every view and function on synthetic results, at a real study's size and at ten times that.

Run from the repository's root as `python -m benchmarks.views`. It uses a private server with PostgreSQL's
default settings, needs about 8 GB of disk, and exits 1 if a target is missed.
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click
import psycopg
import sqlalchemy as sa
from psycopg import pq

from benchmarks import traced_studies
from benchmarks.traced_studies import Traced
from cdtrack.db import connection, local, migrate, query, remake, views
from tests.support import synthetic

# With `fisher` in place of `fixed_head`, and some sites without an effect, so that every view of plain text has rows.
PAPER = replace(
    synthetic.PAPER, objectives=("reconstruction", "fisher", "downstream", "transfer"), zero_kl=0.02
)
TRACED = Traced("traced", runs=5, tasks=1, checkpoints=24, layers=12)
SUITE = Traced("suite", runs=1, tasks=67, checkpoints=20)
# For each kind of study, the studies of each database. All but the first are ten times as large.
DATABASES = {
    "paper": {
        "alone": [PAPER],
        "tenfold": [replace(PAPER, seeds=tuple(range(10)))],
        "ten_studies": [replace(PAPER, name=f"study-{i}", generation=i + 1) for i in range(10)],
    },
    "traced": {"alone": [TRACED], "tenfold": [replace(TRACED, runs=50)]},
    "suite": {"alone": [SUITE], "tenfold": [replace(SUITE, runs=10)]},
}
ARGUMENTS = {
    "objective": "'transfer'",
    "occupancy": 0.5,
    "max_occupancy": 0.5,
    "min_recovered": 0.5,
    "min_correlation": 0.7,
    "min_accuracy": 0.75,
    "min_site_share": 0.1,
    "min_faithfulness": 0.5,
}
# Nobody reads 850,000 excerpts: they search them.
SEARCHES = dict.fromkeys(("strongest_passages", "concept_examples"), "marked LIKE '%river⟦ seven⟧%'")
SECONDS, GROWTH = 1, 12
# A case that has taken this long is not repeated.
PATIENCE_SECONDS = 2
# Among others, a study's results are looked up by index, and alone they are scanned: a few milliseconds apart.
NEIGHBOURS, LOOKUP_SECONDS = 1.5, 0.005


def prepare(server: sa.URL, kind: str, size: str) -> sa.Engine:
    name = f"{kind}_{size}"
    admin = connection.open_engine(server).execution_options(isolation_level="AUTOCOMMIT")
    if not query.run(admin, "SELECT 1 FROM pg_database WHERE datname = %s", [name]).rows:
        with admin.connect() as open_:
            open_.exec_driver_sql(f"CREATE DATABASE {name}")
    engine = connection.open_engine(server.set(database=name))
    if migrate.current(engine) is None:
        migrate.upgrade(engine)
    else:
        remake_views(engine)
    loaded = {row[0] for row in query.run(engine, "SELECT name FROM studies").rows}
    missing = [study for study in DATABASES[kind][size] if study.name not in loaded]
    for study in missing:
        click.echo(f"Loading {study.name} into {name}", err=True)
        if isinstance(study, Traced):
            traced_studies.load(engine, study)
        else:
            synthetic.load(engine, study, checked=False)
    if missing:
        if kind == "paper":
            synthetic.set_some_aside(engine)
        # Now, or autovacuum would do it during the timings.
        with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as open_:
            open_.exec_driver_sql("VACUUM ANALYZE")
    return engine


def remake_views(engine: sa.Engine) -> None:
    """For a database that was kept. A whole upgrade would take its synthetic results for old ones, and correct them."""
    with engine.begin() as open_:
        remake.empty(open_)
        remake.make(open_, engine.url.username)
    migrate.check(engine)


def selection(view: views.ViewSchema, study: str | None) -> str:
    source = f"cdtrack.{view.name}"
    if view.arguments:
        given = ", ".join(["study", *(str(ARGUMENTS[name]) for name in view.arguments[1:])])
        source = f"(SELECT name AS study FROM cdtrack.studies) AS s, {source}({given})"
    where = " AND ".join([f"study = '{study}'" if study else "true", SEARCHES.get(view.name, "true")])
    return f"FROM {source} WHERE {where}"


def read(engine: sa.Engine, view: views.ViewSchema, study: str | None, cpu: bool) -> tuple[float, int]:
    """The seconds from sending the query to having received every row, and the number of rows."""
    with engine.connect() as open_:
        clock = server_clock(open_) if cpu else time.perf_counter
        start = clock()
        rows = received(open_.connection.driver_connection.pgconn, f"SELECT * {selection(view, study)}")
        return clock() - start, rows


def read_copy(engine: sa.Engine, view: views.ViewSchema, study: str, cpu: bool) -> float:
    """The seconds to read the same rows from a plain table. No definition of the view can be much faster."""
    with engine.connect() as open_:
        open_.exec_driver_sql(
            f"CREATE TEMP TABLE copy AS SELECT * {selection(view, study)}".replace("%", "%%")
        )
        clock = server_clock(open_) if cpu else time.perf_counter
        times = []
        for _ in range(3):
            start = clock()
            received(open_.connection.driver_connection.pgconn, "SELECT * FROM copy")
            times.append(clock() - start)
        return min(times)


def received(link: pq.abc.PGconn, sql: str) -> int:
    """Counts the rows as they come. Python decodes none, and they need not all fit in memory."""
    link.send_query(sql.encode())
    link.set_chunked_rows_mode(10_000)
    rows, error = 0, None
    while (result := link.get_result()) is not None:
        rows += result.ntuples
        if result.status == pq.ExecStatus.FATAL_ERROR:
            error = psycopg.errors.error_from_result(result)
    if error:
        raise error
    return rows


def server_clock(open_: sa.Connection) -> Callable[[], float]:
    """The CPU time of the one server process that then does all of a query's work."""
    open_.exec_driver_sql("SET LOCAL max_parallel_workers_per_gather = 0")
    statistics = Path(f"/proc/{open_.exec_driver_sql('SELECT pg_backend_pid()').scalar()}/schedstat")

    def clock() -> float:
        # The kernel brings the figure up to date when the process goes to sleep.
        time.sleep(0.01)
        return int(statistics.read_text().split()[0]) / 1e9

    return clock


def cases(kind: str, engines: dict[str, sa.Engine]) -> Iterator[tuple[str, sa.Engine, str | None]]:
    """Each way to read a view: its name, the database, and the study, or None for all."""
    for size, engine in engines.items():
        studies = DATABASES[kind][size]
        yield size, engine, studies[0].name if len(studies) == 1 else None
        if len(studies) > 1:
            yield "among", engine, studies[4].name


def measure(
    kind: str, engines: dict[str, sa.Engine], view: views.ViewSchema, repeats: int, cpu: bool
) -> dict[str, tuple[float, int]]:
    """Each case's best reading. Nothing if this kind of study has no rows in the view."""
    if kind == "suite" and "objective" in view.arguments:
        # It has no masks, so these functions refuse it.
        return {}
    readings = defaultdict(list)
    # Interleaved, so that a busy moment on the machine does not fall on one case alone.
    for _ in range(repeats):
        for case, engine, study in cases(kind, engines):
            if sum(seconds for seconds, _ in readings[case]) < PATIENCE_SECONDS:
                readings[case].append(read(engine, view, study, cpu))
            if not readings["alone"][0][1]:
                return {}
    return {case: min(taken) for case, taken in readings.items()}


def misses(best: dict[str, tuple[float, int]]) -> list[str]:
    base, _ = best["alone"]
    targets = {
        "time": base > SECONDS,
        "growth": any(seconds > GROWTH * base for seconds, _ in best.values()),
        "neighbours": "among" in best and best["among"][0] > NEIGHBOURS * base + LOOKUP_SECONDS,
    }
    return [name for name, is_missed in targets.items() if is_missed]


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--kind", "kinds", multiple=True, type=click.Choice(DATABASES), help="Only this kind of study.")
@click.option(
    "--skip",
    multiple=True,
    type=click.Choice(["tenfold", "ten_studies"]),
    help="Leave out these large databases.",
)
@click.option("--repeats", default=5, type=click.IntRange(1), help="The best of this many runs counts.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the databases here, for the next run.")
@click.option(
    "--cpu", is_flag=True, help="On a busy Linux machine: count the server's CPU time, on one core."
)
def main(
    names: tuple[str, ...],
    kinds: tuple[str, ...],
    skip: tuple[str, ...],
    repeats: int,
    keep: Path | None,
    cpu: bool,
) -> None:
    with ExitStack() as stack:
        os.environ["CDTRACK_HOME"] = str(keep or stack.enter_context(tempfile.TemporaryDirectory()))
        server = local.start()
        stack.callback(local.stop)
        engines = {
            kind: {size: prepare(server, kind, size) for size in DATABASES[kind] if size not in skip}
            for kind in kinds or DATABASES
        }
        first = next(iter(engines.values()))["alone"]
        known = views.catalogue(first)
        names = names or tuple(name for name in known if "study" in known[name].schema.names)
        click.echo(
            "| Study | View | Rows | ms | 10× as one study | 10× as ten, all read | One of the ten | Missed |"
        )
        click.echo("|---|---|--:|--:|--:|--:|--:|---|")
        has_missed, without_rows = False, set(names)
        for kind, of_kind in engines.items():
            for view in names:
                if best := measure(kind, of_kind, known[view], repeats, cpu):
                    without_rows.discard(view)
                    has_missed |= bool(missed := misses(best))
                    base, rows = best["alone"]
                    if "time" in missed:
                        floor = read_copy(
                            of_kind["alone"], known[view], DATABASES[kind]["alone"][0].name, cpu
                        )
                        missed[0] += f" (a table of these rows: {floor * 1000:,.0f} ms)"
                    ratios = " | ".join(
                        f"{best[case][0] / base:.1f}×" if case in best else ""
                        for case in ("tenfold", "ten_studies", "among")
                    )
                    click.echo(
                        f"| {kind} | `{view}` | {rows:,} | {base * 1000:,.0f} | {ratios} | {', '.join(missed)} |"
                    )
        if without_rows and not kinds:
            has_missed = True
            click.echo(f"\nNo study has rows in: {', '.join(sorted(without_rows))}.")
        version = query.run(first, "SHOW server_version").rows[0][0]
        click.echo(f"\nPostgreSQL {version}, {os.cpu_count()} cores, load {os.getloadavg()[1]:.1f}.")
    sys.exit(int(has_missed))


if __name__ == "__main__":
    main()
