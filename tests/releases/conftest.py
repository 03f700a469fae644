"""Databases, stores and studies as each release left them. `scripts/record_release.py` writes the records."""

import json
import socket
import sqlite3
import tarfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
import sqlalchemy as sa

import cdtrack as package
from cdtrack.db import connection

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
ROLES = ("reader", "submitter", "worker")


@dataclass(frozen=True)
class Stored:
    root: Path
    url: sa.URL

    def text(self, name):
        held = (self.root / name).read_text()
        return held.replace("@ROOT@", str(self.root)).replace("@HOST@", socket.gethostname())

    def views(self):
        return json.loads(self.text("views.json"))

    def execute(self, sql):
        """Also before the upgrade."""
        engine = connection.open_engine(self.url)
        with engine.begin() as open_:
            cursor = open_.connection.driver_connection.execute(sql)
            rows = cursor.fetchall() if cursor.description else None
        engine.dispose()
        return rows


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, server, tmp_path, monkeypatch):
    """Not yet upgraded. Commands use it."""
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    found = Stored(tmp_path, server.create("template0"))
    known = {name for (name,) in found.execute("SELECT rolname FROM pg_roles")}
    for role in {f"released_{kind}" for kind in ROLES} - known:
        found.execute(f"CREATE ROLE {role}")
    found.execute(found.text("database.sql"))
    with closing(sqlite3.connect(tmp_path / "home" / "mlflow" / "mlflow.db")) as store:
        store.executescript(found.text("mlflow.sql"))
    monkeypatch.setenv("CDTRACK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CDTRACK_DATABASE_URL", found.url.render_as_string())
    monkeypatch.setenv("LOGNAME", "owner")
    yield found
    server.drop(found.url)


@pytest.fixture
def upgraded(stored, cdtrack):
    cdtrack("db", "upgrade")
    with package.connect() as db:
        yield db
