"""Databases, stores and studies as each release left them. `scripts/record_release.py` writes the records."""

import functools
import io
import json
import lzma
import socket
import sqlite3
import tarfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from cdtrack.cli import main
from cdtrack.db import connection

RECORDS = Path(__file__).parents[1] / "releases"
# 3c3d8f6 is 0.1.0, and ca3f991 is 0.3.0.
RELEASES = sorted(path.parent for path in RECORDS.glob("*/stored.tar.xz"))
ROLES = ("reader", "submitter", "worker")
# Replaces one folder's name by another wherever a table has it, without firing any trigger.
_MOVE = """
    SET LOCAL session_replication_role = replica;
    DO $$ DECLARE statement text; BEGIN
        FOR statement IN
            SELECT format('UPDATE %1$s SET %2$I = replace(%2$I::text, $1, $2)::%3$s WHERE strpos(%2$I::text, $1) > 0',
                          attrelid::regclass, attname, atttypid::regtype)
            FROM pg_attribute JOIN pg_class t ON t.oid = attrelid
            WHERE relnamespace = 'cdtrack'::regnamespace AND relkind = 'r' AND attgenerated = ''
              AND atttypid::regtype::text IN ('text', 'text[]', 'json', 'jsonb')
        LOOP EXECUTE statement USING '{old}', '{new}'; END LOOP;
    END $$"""
# Loading and upgrading take a second, so each is done once. Each value is a `Stored` whose database later tests
# copy. A copy has all but the grants on the database itself, such as CONNECT.
_templates = {}


@dataclass(frozen=True)
class Stored:
    """A release's database, and the folder with its home, study files and checkpoints."""

    root: Path
    url: sa.URL

    def text(self, name):
        text = (self.root / name).read_text()
        return text.replace("@ROOT@", str(self.root)).replace("@HOST@", socket.gethostname())

    def views(self):
        """For each view and function, what it gave under the release. `recorded` makes a DataFrame of one."""
        return json.loads(self.text("views.json"))

    def execute(self, sql):
        """Works before the upgrade too."""
        engine = connection.open_engine(self.url)
        with engine.begin() as transaction:
            cursor = transaction.connection.driver_connection.execute(sql)
            rows = cursor.fetchall() if cursor.description else None
        engine.dispose()
        return rows


def recorded(view, studies=None):
    frame = pd.DataFrame(view["rows"], columns=view["columns"])
    return frame[frame.study.isin(studies)] if studies is not None and "study" in frame else frame


@contextmanager
def restored(release, server, folder, upgraded=False):
    """Unpacks a release's record into `folder` and a new database. Commands then use both.

    With `upgraded`, the database is a copy of one that `cdtrack db upgrade` has brought up to date.
    """
    with tarfile.open(fileobj=io.BytesIO(_unpacked(release))) as archive:
        archive.extractall(folder, filter="data")
    template = _templates.get((release, upgraded))
    stored = Stored(folder, server.create(template.url.database if template else "template0"))
    with closing(sqlite3.connect(folder / "home" / "mlflow" / "mlflow.db")) as store:
        store.executescript(stored.text("mlflow.sql"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDTRACK_HOME", str(folder / "home"))
        patch.setenv("CDTRACK_DATABASE_URL", stored.url.render_as_string())
        patch.setenv("LOGNAME", "owner")
        if template:
            stored.execute(_MOVE.format(old=template.root, new=folder))
        else:
            _load(stored, upgraded)
            _templates[release, upgraded] = Stored(folder, server.copy(stored.url))
        yield stored
    server.drop(stored.url)


@functools.cache
def _unpacked(release):
    return lzma.decompress((release / "stored.tar.xz").read_bytes())


def _load(stored, upgraded):
    existing = {name for (name,) in stored.execute("SELECT rolname FROM pg_roles")}
    for role in {f"released_{kind}" for kind in ROLES} - existing:
        stored.execute(f"CREATE ROLE {role}")
    stored.execute(stored.text("database.sql"))
    if upgraded:
        result = CliRunner().invoke(main, ["db", "upgrade"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
