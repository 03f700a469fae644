import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg
import pytest

from cdtrack.db import binaries, connection, local
from cdtrack.db.statement import execute
from cdtrack.domain.errors import CdtrackError

AWKWARD = 'my "home" $HOME é'

# Python itself may be where only root can read it, so all is imported before the change of user.
AS_ORDINARY_USER = """
import os, pwd, sys, encodings.ascii, filelock, psycopg
from cdtrack.db import connection, local
if os.geteuid() == 0:
    user = pwd.getpwnam("daemon")
    os.chown(sys.argv[1], user.pw_uid, user.pw_gid)
    os.setgroups([]), os.setgid(user.pw_gid), os.setuid(user.pw_uid)
try:
    with psycopg.connect(connection.shown(local.start())) as direct:
        print(direct.execute("SELECT 6 * 7").fetchone()[0])
finally:
    print(local.stop())
"""


@pytest.fixture(scope="module")
def started_twice_at_once(tmp_path_factory):
    """A long home inside a folder that only its owner can enter, and what two first commands printed."""
    home = tmp_path_factory.mktemp("private") / AWKWARD / ("long" * 25)
    command = [
        sys.executable,
        "-m",
        "cdtrack",
        "sql",
        "SELECT pg_postmaster_start_time(), count(*) FROM cells",
    ]
    environment = os.environ | {"CDTRACK_HOME": str(home), "PGPORT": "1", "PGDATA": "/nowhere"}
    commands = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, umask=0o077) for _ in "ab"]
    yield home, [(one.communicate()[0], one.returncode) for one in commands]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_HOME", str(home))
        local.stop()


@pytest.fixture
def home(started_twice_at_once, monkeypatch):
    monkeypatch.setenv("CDTRACK_HOME", str(started_twice_at_once[0]))
    return started_twice_at_once[0]


def test_two_first_commands_share_one_migrated_server(started_twice_at_once):
    home, (first, second) = started_twice_at_once
    assert first[0].split()[-1:] == [b"0"]
    assert first == second
    assert first[1] == 0
    assert home.parents[1].stat().st_mode & 0o077 == 0


def test_data_outlives_db_stop(home, cdtrack):
    execute(connection.connect(), "CREATE TABLE public.kept AS SELECT 7 AS n")
    assert "Stopped" in cdtrack("db", "stop").stderr
    assert "not running" in cdtrack("db", "stop").stderr
    with psycopg.connect(cdtrack("db", "url").stdout.strip()) as direct:
        assert direct.execute("TABLE public.kept").fetchone() == (7,)


def test_it_lets_no_other_user_in(home):
    url = local.start()
    engine = connection.open_engine(url)
    assert execute(engine, "SHOW listen_addresses") == [("",)]
    assert execute(engine, "SELECT type, auth_method FROM pg_hba_file_rules") == [("local", "peer")]
    assert execute(engine, "SELECT sys_name FROM pg_ident_file_mappings") == [
        (pwd.getpwuid(os.geteuid()).pw_name,)
    ]
    for folder in (Path(url.query["host"]), home / "postgres"):
        assert folder.stat().st_mode & 0o077 == 0
    if os.geteuid() == 0:
        # The server's own account can enter the folder, and is refused all the same.
        psql = [binaries.find(None) / "psql", "-wc", "SELECT 1", connection.shown(url)]
        for user, cause in (("daemon", "Permission denied"), (local._owner(), "Peer authentication failed")):
            assert cause in subprocess.run(psql, user=user, cwd="/", capture_output=True, text=True).stderr


def test_another_host_is_refused(home, monkeypatch, cdtrack):
    monkeypatch.setattr("socket.gethostname", lambda: "node-17")
    for command in (["status"], ["db", "stop"]):
        assert "two hosts would corrupt it" in cdtrack(*command, status=1).stderr


def test_a_process_that_inherited_the_servers_number_is_left_alone(home):
    local.start()
    record = home / "postgres" / "data" / "postmaster.pid"
    lines = record.read_text().splitlines()
    local.stop()
    with subprocess.Popen(["sleep", "1000"], user=local._owner() if os.geteuid() == 0 else None) as bystander:
        try:
            record.write_text("\n".join([str(bystander.pid), *lines[1:], ""]))
            record.chmod(0o644)
            assert execute(connection.connect(), "SELECT 1") == [(1,)]
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_an_ordinary_user_gets_a_server_in_an_awkward_home():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        printed = subprocess.check_output(
            [sys.executable, "-c", AS_ORDINARY_USER, folder],
            env=os.environ | {"CDTRACK_HOME": f"{folder}/{AWKWARD}"},
        )
    assert printed.split() == [b"42", b"True"]


def test_data_of_another_major_version_asks_for_its_own_programs(monkeypatch, tmp_path):
    async def offline(major, prefix):
        raise OSError("no network")

    monkeypatch.setattr(binaries, "_download", offline)
    monkeypatch.setattr("platformdirs.site_cache_dir", lambda name: tmp_path)
    with pytest.raises(CdtrackError, match=r"no PostgreSQL 99.*no network.*CDTRACK_DATABASE_URL"):
        binaries.find(99)


def test_a_home_that_cannot_be_made_is_named(monkeypatch, tmp_path, cdtrack):
    monkeypatch.setenv("CDTRACK_HOME", shutil.copy(__file__, tmp_path))
    assert "Set CDTRACK_HOME" in cdtrack("status", status=1).stderr
