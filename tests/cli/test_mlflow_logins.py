"""A team's MLflow server keeps strangers out, and gives each role what it needs and no more."""

import json

import pytest
import requests
from click.testing import CliRunner

import cdtrack as package
from cdtrack.cli import main
from tests.support import logins, services, tiny

PASSWORD = "a password of this test"
SETTINGS = """[mlflow]
database_uri = sqlite:///logins.db
admin_username = admin
default_permission = NO_PERMISSIONS
auth_cache_ttl_seconds = 60
"""


@pytest.fixture
def guarded(tmp_path):
    """The URI of a server with the team page's settings."""
    (tmp_path / "logins.ini").write_text(SETTINGS)
    variables = {
        "MLFLOW_AUTH_CONFIG_PATH": str(tmp_path / "logins.ini"),
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "of this test",
    }
    with services.Mlflow(tmp_path / "server", "--app-name", "basic-auth", **variables) as server:
        yield server.uri


@pytest.fixture
def mlflow_check(cdtrack):
    return lambda: next(
        row for row in json.loads(cdtrack("doctor", "--json").stdout) if row["check"] == "mlflow"
    )


@pytest.mark.xdist_group("processes")
def test_each_role_can_do_its_part_and_only_the_owner_can_delete(
    guarded, database, cdtrack, mlflow_check, monkeypatch, tmp_path
):
    urls = {"admin": database.url} | {
        kind: logins.create(database.url, kind) for kind in ("submitter", "worker", "reader")
    }
    names = {kind: url.username for kind, url in urls.items()} | {"admin": "admin"}

    def act_as(kind):
        monkeypatch.setenv("CDTRACK_DATABASE_URL", logins.text(urls[kind]))
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", names[kind])
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)

    def status(kind, action, **body):
        login = (names[kind], PASSWORD) if kind else None
        return requests.post(f"{guarded}/api/2.0/mlflow/runs/{action}", json=body, auth=login).status_code

    assert "~/.mlflow/credentials" in cdtrack("db", "mlflow", guarded, status=1).stderr
    act_as("admin")
    cdtrack("db", "mlflow", guarded)
    too_short = CliRunner().invoke(main, ["db", "grant", names["reader"], "reader"], input="short\n" * 2)
    assert "at least 12 characters" in too_short.stderr
    for kind in ("submitter", "worker", "reader"):
        granted = CliRunner().invoke(main, ["db", "grant", names[kind], kind], input=f"{PASSWORD}\n" * 2)
        assert granted.exit_code == 0, granted.output
        assert PASSWORD not in granted.output

    act_as("submitter")
    model = {"name": "tiny", "path": tiny.save_run(tmp_path / "run", [10]).name, "layers": [0], "concepts": 2}
    cdtrack("enqueue", tiny.write_study(tmp_path, models=[model], objectives="reconstruction"))
    act_as("worker")
    cdtrack("work", "--drain", "--device", "cpu")
    assert mlflow_check()["state"] == "ok"
    act_as("reader")
    assert mlflow_check()["state"] == "ok"
    with package.connect() as db:
        [(cell_id, run_id)] = db.view("cell_results")[["cell_id", "mlflow_run_id"]].itertuples(index=False)
        assert db.cell(cell_id).gates.shape == (2,)

    tag = {"run_id": run_id, "key": "note", "value": "mine"}
    assert [status(kind, "set-tag", **tag) for kind in (None, "reader", "worker")] == [401, 403, 200]
    assert [status(kind, "delete", run_id=run_id) for kind in (None, "submitter", "worker")] == [
        401,
        403,
        403,
    ]

    act_as("admin")
    cdtrack("db", "grant", names["worker"], "reader")
    cdtrack("db", "grant", names["reader"], "none")
    assert [status(kind, "set-tag", **tag) for kind in ("worker", "reader")] == [403, 401]

    assert list(tmp_path.glob("server/artifacts/**/cell-*"))
    cdtrack("delete", "tiny", "--yes")
    cdtrack("db", "gc", "--yes", "--keep-days", 0)
    assert not list(tmp_path.glob("server/artifacts/**/cell-*"))
    assert PASSWORD not in (tmp_path / "server" / "log").read_text()
