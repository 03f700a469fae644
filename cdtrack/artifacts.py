"""Runs and files in MLflow. No other module knows it."""

import hashlib
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from cdtrack.db.stores import Address, with_credentials
from cdtrack.errors import CdtrackError, first_line
from cdtrack.home import folder

T = TypeVar("T")

CELLS = "cdtrack"
SHARED = "cdtrack-shared"

_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # By default one call to a server that is down waits four minutes. Callers do the waiting instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
}
_TRIES = 3


class StoreDown(CdtrackError):
    """The store does not answer, and may come back."""


class StoreRefuses(CdtrackError):
    """The store will not take this machine's work until someone acts."""


class Damaged(CdtrackError):
    """A file is missing from the store, or is not the one that was recorded."""


@dataclass(frozen=True)
class Artifact:
    run_id: str
    path: str
    sha256: str


def environment() -> dict[str, str]:
    """For MLflow, in this process or a child. What the user has set stays."""
    return {name: os.environ.get(name, value) for name, value in _ENVIRONMENT.items()}


class Store:
    def __init__(self, address: Address) -> None:
        os.environ.update(environment())
        self.address = address
        self._client: Any = None
        self._experiments: dict[str, str] = {}
        self._shared_run: str | None = None

    def prepare(self) -> None:
        """Makes the experiments, and raises unless teammates can read what is written to them."""
        for name in (CELLS, SHARED):
            experiment = self._call(lambda client, name=name: self._experiment(client, name))  # type: ignore[misc]
            if experiment.lifecycle_stage != "active":
                raise StoreRefuses(
                    f"The MLflow experiment {name!r} was deleted. "
                    f"Restore it with `mlflow experiments restore -x {experiment.experiment_id}`."
                )
            if not self.address.host and experiment.artifact_location.startswith(("/", ".", "file:")):
                raise StoreRefuses(
                    f"The MLflow experiment {name!r} keeps artifacts in {experiment.artifact_location}, a folder on "
                    "each worker's own disk that the team cannot read. Start the server with "
                    "--artifacts-destination, and rename that experiment."
                )
            self._experiments[name] = experiment.experiment_id

    def start_run(self, experiment: str, name: str, tags: Mapping[str, str]) -> str:
        try:
            return self._call(
                lambda c: c.create_run(self._experiments[experiment], tags=dict(tags), run_name=name)
            ).info.run_id
        except StoreDown:
            raise
        except Exception:
            self.prepare()
            raise

    def log(
        self, run_id: str, parameters: Mapping[str, object], metrics: Iterable[tuple[str, float, int]]
    ) -> None:
        """Each metric is a name, a value and a step."""
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        points = [Metric(name, value, now, step) for name, value, step in metrics]
        named = [Param(name, str(value)) for name, value in parameters.items()]
        self._call(lambda client: client.log_batch(run_id, points, named))

    def end_run(self, run_id: str, status: str) -> None:
        self._call(lambda client: client.set_terminated(run_id, status))

    def open_runs(self, tags: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """The tags of the cells' runs that have these tags and are still RUNNING, by run."""
        condition = " AND ".join(
            ["attributes.status = 'RUNNING'", *(f"tags.`{k}` = '{v}'" for k, v in tags.items())]
        )
        runs = self._call(lambda client: client.search_runs([self._experiments[CELLS]], condition))
        return {run.info.run_id: run.data.tags for run in runs}

    def close_shared_runs(self) -> None:
        """They only hold files, so none has a reason to be RUNNING."""
        for run in self._call(
            lambda c: c.search_runs([self._experiments[SHARED]], "attributes.status = 'RUNNING'")
        ):
            self.end_run(run.info.run_id, "FINISHED")

    def put(self, run_id: str, name: str, data: bytes) -> Artifact:
        """The path holds the hash, so no upload can replace another's file."""
        sha256 = hashlib.sha256(data).hexdigest()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"{name}-{sha256}.safetensors")
            path.write_bytes(data)
            self._call(lambda client: client.log_artifact(run_id, str(path)))
        return Artifact(run_id, path.name, sha256)

    def put_shared(self, name: str, data: bytes) -> Artifact:
        """A file that belongs to no one cell. Each worker keeps its own in one run."""
        if self._shared_run is None:
            run_id = self.start_run(SHARED, f"shared files from {socket.gethostname()}", {})
            self.end_run(run_id, "FINISHED")
            self._shared_run = run_id
        return self.put(self._shared_run, name, data)

    def get(self, artifact: Artifact) -> bytes:
        def download(client: Any) -> bytes:
            with tempfile.TemporaryDirectory() as scratch:
                data = Path(client.download_artifacts(artifact.run_id, artifact.path, scratch)).read_bytes()
            if hashlib.sha256(data).hexdigest() != artifact.sha256:
                raise ValueError("its SHA-256 is not the one recorded")
            return data

        try:
            return self._call(download)
        except CdtrackError:
            raise
        except Exception as error:
            raise Damaged(
                f"The artifact {artifact.path} of MLflow run {artifact.run_id} cannot be used: {first_line(error)}. "
                "Restore the store from a backup, or raise the study's `generation` to compute afresh."
            ) from error

    def _call(self, call: Callable[[Any], T]) -> T:
        """MLflow raises alike for a server that is down and for a bad request, so a failure is followed by a probe."""
        for _ in range(_TRIES - 1):
            try:
                return call(self._connected())
            except Exception:
                self._probe()
        return call(self._connected())

    def _probe(self) -> None:
        try:
            self._connected().search_experiments(max_results=1)
        except Exception as error:
            status = getattr(error, "get_http_status_code", lambda: None)()
            if status in (401, 403) or isinstance(error, PermissionError):
                raise StoreRefuses(
                    f"MLflow at {self.address.uri} refuses this machine: {first_line(error)}. Check the credentials; "
                    "a server that is reached by name needs --allowed-hosts."
                ) from error
            raise StoreDown(f"MLflow at {self.address.uri} does not answer: {first_line(error)}.") from error

    def _connected(self) -> Any:
        if self._client is None:
            from mlflow import MlflowClient

            if self.address.host:
                self._folder().mkdir(mode=0o700, parents=True, exist_ok=True)
                # Workers would race to create a new store's tables.
                with FileLock(self._folder() / "mlflow.lock"):
                    self._client = MlflowClient(self.address.uri)
            else:
                self._client = MlflowClient(self.address.uri)
        return self._client

    def _folder(self) -> Path:
        return self.address.sqlite_file.parent if self.address.sqlite_file else folder("mlflow")

    def _experiment(self, client: Any, name: str) -> Any:
        """If another worker creates it first, this raises, and the next try finds it."""
        if found := client.get_experiment_by_name(name):
            return found
        # Without a location, a database store would use ./mlruns of whoever came first.
        location = (self._folder() / "artifacts" / name).as_uri() if self.address.host else None
        return client.get_experiment(client.create_experiment(name, location))


class Archive:
    """Reads from every store that the database has used, newest first."""

    def __init__(self, history: Sequence[Address]) -> None:
        reachable = [address for address in history if address.host in (None, socket.gethostname())]
        self._stores = [Store(with_credentials(address)) for address in reachable]
        self._elsewhere = [address.host for address in history if address not in reachable]

    def get(self, artifact: Artifact) -> bytes:
        errors: list[CdtrackError] = []
        for store in self._stores:
            try:
                return store.get(artifact)
            except (Damaged, StoreDown) as error:
                errors.append(error)
        if self._elsewhere and not (errors and isinstance(errors[0], StoreDown)):
            raise Damaged(
                f"The artifact {artifact.path} is in a store on the disk of {self._elsewhere[0]}. Read it there."
            )
        raise errors[0]


def ui_command(address: Address, port: int) -> tuple[list[str], dict[str, str]]:
    """Arguments and environment. The URI may hold a password, so it stays out of the arguments."""
    arguments = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    settings = {"MLFLOW_BACKEND_STORE_URI": address.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return arguments, os.environ | environment() | settings
