import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psycopg
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from cdtrack.db import connection, control, migrate, query
from cdtrack.db.statement import execute
from cdtrack.domain.errors import CdtrackError, scrub
from tests.support import logins

VARIABLE = "CDTRACK_DATABASE_URL"


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize("scheme", ["postgresql", "postgres", "postgresql+psycopg"])
def test_each_scheme_connects_and_db_url_gives_one_that_libpq_takes(server, monkeypatch, cdtrack, scheme):
    url = logins.create(server.create(), options="SUPERUSER").update_query_dict({"application_name": "a b"})
    monkeypatch.setenv(VARIABLE, f" {logins.text(url.set(drivername=scheme))}\n")
    assert cdtrack("sql", "SELECT user", "--format", "csv").stdout.split() == ["user", url.username]
    printed = cdtrack("db", "url").stdout.strip()
    assert "tr0ub" not in printed
    with psycopg.connect(printed, password=logins.PASSWORD) as direct:
        assert direct.execute("SHOW application_name").fetchone() == ("a b",)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://ann:hunter2@127.0.0.1:{port}/x", "Connection refused"),
        ("postgresql://ann@127.0.0.1:{port}/x?password=hunter2", "Connection refused"),
        ("postgresql://ann:hunter2@127.0.0.1:{port}/x?sslmode=maybe", "sslmode"),
        ("postgresql://ann:hunter2@127.0.0.1:{port}/x?colour=red", "colour"),
        ("postgresql://ann:a@hunter2@127.0.0.1:{port}/x", "%40"),
        ("postgresql://ann:a@hunter2?b@127.0.0.1:{port}/x", "%40"),
        ("postgresql://ann@127.0.0.1:{port}/x?password=a@hunter2", "%40"),
        ("postgresql://ann:hunter2/x", "not a URL"),
        ("host=127.0.0.1 password=hunter2", "not a URL"),
        ("mysql://ann:hunter2@127.0.0.1:{port}/x", "PostgreSQL"),
    ],
)
def test_a_url_that_leads_nowhere_gets_one_line_without_the_password(
    monkeypatch, cdtrack, closed_port, url, cause
):
    monkeypatch.setenv(VARIABLE, url.format(port=closed_port))
    (line,) = cdtrack("status", status=1).output.splitlines()
    assert cause in line
    assert VARIABLE in line
    assert "hunter2" not in line
    with pytest.raises(CdtrackError) as raised:
        connection.connect()
    assert "hunter2" not in str(raised.value)


def test_a_wrong_password_is_told_from_a_server_that_is_down(server, monkeypatch, cdtrack):
    monkeypatch.setenv(VARIABLE, logins.text(logins.create(server.url).set(password="hunter2")))
    message = cdtrack("status", status=1).output
    assert "refused the connection: password authentication failed" in message
    assert "hunter2" not in message


def test_a_server_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(CdtrackError, match="timeout"):
        connection.connect(f"postgresql://127.0.0.1:{mute.getsockname()[1]}/x?connect_timeout=2")


def test_connections_have_timeouts_and_replace_themselves_when_they_die(server, database):
    with database.connect() as open_:
        settings = open_.connection.driver_connection.info.get_parameters()
    assert int(settings["connect_timeout"]) <= 10
    assert "keepalives_idle" in settings
    before = execute(database, "SELECT pg_backend_pid()")[0][0]
    execute(server.admin, "SELECT pg_terminate_backend(:pid, 100000)", pid=before)
    assert execute(database, "SELECT pg_backend_pid()")[0][0] != before


def test_commands_leave_nothing_on_a_connection_that_a_pooler_would_hand_to_another(database):

    state = """SELECT pg_backend_pid(), current_setting('search_path'), current_setting('transaction_read_only'),
               (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
    before = execute(database, state)
    for _ in range(10):
        query.run(database, "SELECT 1")
        with database.begin() as open_:
            control.lock(open_, "study")
    migrate.upgrade(database)
    assert execute(database, state) == before


def test_upgrades_at_once_take_turns_and_leave_mlflows_version_table_alone(server):
    engine = connection.open_engine(server.create("template0"))
    execute(engine, "CREATE TABLE public.alembic_version AS SELECT 'mlflow' AS version_num")

    command = [sys.executable, "-m", "cdtrack", "db", "upgrade"]
    environment = os.environ | {VARIABLE: logins.text(engine.url)}
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: subprocess.run(command, env=environment).returncode, range(2))) == [
            0,
            0,
        ]
    assert migrate.current(engine) == migrate.revisions()[-1]
    assert execute(engine, "TABLE public.alembic_version") == [("mlflow",)]


def test_a_database_that_cannot_hold_all_text_is_refused(server):
    execute(server.admin, "CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'")
    with pytest.raises(CdtrackError, match="encoding is LATIN1"):
        migrate.upgrade(connection.open_engine(server.url.set(database="latin")))


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=8).map("S3{}cr".format))
def test_scrubbing_removes_the_password_however_it_is_quoted(password):
    url = f"postgresql://ann:{quote(password, safe='')}@db/x"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, url)
        assert scrub(f"at {url}: bad {password!s}.") == "at postgresql://ann:***@db/x: bad ***."


def test_a_password_that_is_the_commands_name_does_not_garble_messages(monkeypatch):
    monkeypatch.setenv(VARIABLE, "postgresql://cdtrack:cdtrack@db/x")
    assert (
        scrub("Run `cdtrack db upgrade` on http://a:cdtrack@b")
        == "Run `cdtrack db upgrade` on http://a:***@b"
    )


def test_postgresql_stores_any_scrubbed_text(database):
    with database.connect() as open_:
        assert open_.scalar(sa.text("SELECT :text"), {"text": scrub("a\0b\udc80")}) == r"a\0b\udc80"


def test_a_url_with_several_hosts_reaches_the_one_that_answers(database):
    url = connection.team_url("postgresql://ann:a%40b,c@h1:5433,[::1]/db?target_session_attrs=read-write")
    assert (url.password, url.database) == ("a@b,c", "db")
    assert (
        connection.shown(url)
        == "postgresql://ann@/db?target_session_attrs=read-write&host=h1%2C%3A%3A1&port=5433%2C5432"
    )
    sockets = database.url.query["host"]
    both = database.url.set(port=None).update_query_dict(
        {"host": f"{sockets},{sockets}", "port": "1,5432", "target_session_attrs": "read-write"}
    )
    connection.connect(both.render_as_string()).dispose()
