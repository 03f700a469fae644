import os
import socket
import subprocess
import sys

import mlflow

from cdtrack.db import query
from cdtrack.tracking import artifacts
from tests.services import wait_until


def test_ui_serves_the_local_stores_runs_and_leaves_no_server_behind(demo, cdtrack, monkeypatch):
    monkeypatch.setenv("CDTRACK_DATABASE_URL", demo.url)
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        assert "--port" in cdtrack("ui", "--port", port, status=1).stderr

    run_id, kl = query.run(demo.engine, "SELECT mlflow_run_id, kl FROM cell_results LIMIT 1").rows[0]
    command = [sys.executable, "-m", "cdtrack", "ui", "--no-browser", "--port", str(port)]
    with subprocess.Popen(
        command, env=os.environ | artifacts.environment(), stdout=subprocess.PIPE, text=True
    ) as ui:
        try:
            assert ui.stdout.readline() == f"http://127.0.0.1:{port}\n"
            assert mlflow.MlflowClient(f"http://127.0.0.1:{port}").get_run(run_id).data.metrics["kl"] == kl
        finally:
            ui.terminate()
    assert ui.returncode == 143

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port))

    wait_until(is_closed)
