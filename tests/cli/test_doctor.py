import json
import os
import socket

import pytest

from cdtrack.db import stores
from cdtrack.domain.store import address
from cdtrack.launch import devices


@pytest.fixture
def doctor(cdtrack):
    def run(status):
        return {row["check"]: row for row in json.loads(cdtrack("doctor", "--json", status=status).stdout)}

    return run


@pytest.fixture
def one_gpu(monkeypatch):
    """Asking torch takes seconds; one test does."""
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("cuda:0", "Test GPU", 80 * 10**9)])


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_sound_installation_passes_and_reads_an_artifact(demo, doctor, monkeypatch):
    import torch

    monkeypatch.setenv("CDTRACK_DATABASE_URL", demo.url)
    found = doctor(0)
    assert {found[name]["state"] for name in ("database", "schema", "rights", "queue", "mlflow")} == {"ok"}
    assert "recorded hash" in found["mlflow"]["detail"]
    assert found["devices"]["detail"].count("cuda:") == torch.cuda.device_count()


def test_a_database_that_is_down_fails_and_the_machine_is_still_checked(
    doctor, monkeypatch, one_gpu, closed_port
):
    monkeypatch.setenv("CDTRACK_DATABASE_URL", f"postgresql://ann:hunter2@127.0.0.1:{closed_port}/x")
    found = doctor(1)
    assert [found[name]["state"] for name in ("database", "schema", "mlflow")] == [
        "failed",
        "skipped",
        "skipped",
    ]
    assert "cuda:0: Test GPU, 80 GB" in found["devices"]["detail"]
    assert "hunter2" not in str(found)


def test_a_missing_schema_fails_and_is_not_created(server, doctor, monkeypatch, one_gpu):
    monkeypatch.setenv("CDTRACK_DATABASE_URL", server.create("template0").render_as_string())
    for _ in range(2):
        assert "db upgrade" in doctor(1)["schema"]["detail"]


def test_an_mlflow_that_is_down_fails_and_cannot_be_chosen(
    database, doctor, cdtrack, monkeypatch, one_gpu, closed_port
):
    uri = f"http://ann:hunter2@127.0.0.1:{closed_port}"
    assert "hunter2" not in cdtrack("db", "mlflow", uri, status=1).output
    assert "No store is recorded" in cdtrack("db", "mlflow").stderr

    with database.begin() as open_:
        stores.record(open_, address(uri))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    found = doctor(1)["mlflow"]
    assert "does not answer" in found["detail"]
    assert "hunter2" not in found["detail"]
    for command in (["db", "mlflow"], ["ui", "--no-browser"]):
        assert cdtrack(*command).stdout == f"http://127.0.0.1:{closed_port}\n"


def test_a_gpu_hidden_from_torch_is_a_warning(doctor, monkeypatch, tmp_path, closed_port):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CDTRACK_DATABASE_URL", f"postgresql://ann@127.0.0.1:{closed_port}/x")
    monkeypatch.setattr(devices, "gpus", list)
    found = doctor(1)["devices"]
    assert found["state"] == "warning"
    assert "check CUDA_VISIBLE_DEVICES" in found["detail"]
