"""Runs and files in MLflow, through its public client."""

import errno
import hashlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from cdtrack.domain import files
from cdtrack.domain.errors import CdtrackError, first_line, scrub
from cdtrack.domain.home import folder
from cdtrack.domain.store import Address, Artifact, with_credentials
from cdtrack.tracking import local_client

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
_SQLITE_CANNOT_WRITE = ("database or disk is full", "readonly database")
_REJECTIONS = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "INVALID_STATE")


class StoreDown(CdtrackError):
    """The store does not answer, and may come back."""

    # If set, it tells whether the store now answers other calls, and so fails only this one.
    store_answers: Callable[[], bool] | None = None


class StoreRefuses(CdtrackError):
    """The store will not take this machine's work until someone acts."""


class Damaged(CdtrackError):
    """A file is missing from the store, or is not the one that was recorded."""


class Lost(Damaged):
    """Every store that could have it has answered."""


class _Rejected(CdtrackError):
    """The store works, and will not do what was asked."""


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    tags: Mapping[str, str]
    parameters: Mapping[str, str]
    metrics: Sequence[tuple[str, float, int]]  # name, finite value and step
    file: bytes
    started_at: int = field(default_factory=lambda: int(time.time() * 1000))


def environment() -> dict[str, str]:
    """For MLflow, in this process or a child. What the user has set stays."""
    return {name: os.environ.get(name, value) for name, value in _ENVIRONMENT.items()}


class Store:
    """Any call may raise StoreDown, and is then safe to repeat."""

    def __init__(self, address: Address, detached: bool = False) -> None:
        os.environ.update(environment())
        self.address, self._detached = address, detached
        self._client: Any = None
        self._experiments: dict[str, Any] = {}
        self._shared_run: str | None = None
        self._begun: WeakKeyDictionary[Run, str] = WeakKeyDictionary()

    def prepare(self) -> None:
        """Makes the experiments, and raises unless teammates can read what is written to them."""
        for name in (CELLS, SHARED):
            experiment = self._call(partial(self._experiment, name))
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
            self._experiments[name] = experiment

    def open_cells(self, runs: Sequence[Run]) -> list[Artifact]:
        """Writes each run with its file, and leaves it RUNNING."""
        return [self._write(run) for run in runs]

    def end_runs(self, statuses: Mapping[str, str]) -> None:
        for run_id, status in statuses.items():
            # Someone may have deleted it.
            with suppress(_Rejected):
                self._call(methodcaller("set_terminated", run_id, status))

    def open_runs(self, tags: Mapping[str, str], experiment: str = CELLS) -> dict[str, dict[str, str]]:
        """The tags of the runs that have these tags and are still RUNNING, by run."""
        condition = " AND ".join(
            ["attributes.status = 'RUNNING'", *(f"tags.`{k}` = '{v}'" for k, v in tags.items())]
        )
        experiment_id = self._experiments[experiment].experiment_id
        runs = self._call(lambda client: client.search_runs([experiment_id], condition))
        return {run.info.run_id: run.data.tags for run in runs}

    def put_shared(self, name: str, data: bytes) -> Artifact:
        """A file that belongs to no one cell. Each worker keeps its own in one run."""
        if self._shared_run is None or not self._is_active(self._shared_run):
            run = self._start(SHARED, f"shared files from {socket.gethostname()}", {})
            self.end_runs({run: "FINISHED"})
            self._shared_run = run
        return self._put(SHARED, self._shared_run, name, data)

    def prove(self) -> None:
        """Raises unless a file can be written, and read back."""
        probe = Store(self.address)
        probe.prepare()
        file = probe.put_shared("probe", b"cdtrack")
        probe.get(file)
        probe.delete([file], [file.run_id])

    def delete(self, files: Sequence[Artifact], runs: Sequence[str]) -> list[Artifact]:
        """Gives the files that it did not delete."""

        def remove(file: Artifact, client: Any) -> None:
            from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

            place = client.get_run(file.run_id).info.artifact_uri
            get_artifact_repository(place, tracking_uri=self.address.uri).delete_artifacts(file.path)

        left = []
        for file in files:
            try:
                if path := self._on_disk(file):
                    path.unlink()
                else:
                    self._call(partial(remove, file))
            except (_Rejected, OSError):
                left.append(file)
        for run_id in runs:
            with suppress(_Rejected):
                self._call(methodcaller("delete_run", run_id))
        return left

    def get(self, artifact: Artifact) -> bytes:
        def download(client: Any) -> bytes:
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    data = Path(
                        client.download_artifacts(artifact.run_id, artifact.path, scratch)
                    ).read_bytes()
                except Exception:
                    # MLflow raises alike for a file that is missing and for a server that is down.
                    if _listed(client, artifact):
                        raise
                    raise _Rejected("it is not there") from None
            if (
                not artifact.holds(data)
                and (listed := _listed(client, artifact))
                and listed.file_size not in (None, len(data))
            ):
                raise ConnectionError(
                    "something else was sent in place of a file, such as a proxy's login page"
                )
            return data

        try:
            # From the disk, it needs no connection, and so no right to write.
            data = path.read_bytes() if (path := self._on_disk(artifact)) else self._call(download)
            if not artifact.holds(data):
                raise _Rejected("its SHA-256 is not the one recorded")
            return data
        except _Rejected as error:
            raise Lost(
                f"The artifact {artifact.path} of MLflow run {artifact.run_id} cannot be used: {first_line(error)}. "
                "After `cdtrack doctor --deep`, a worker makes it again."
            ) from error

    def _write(self, run: Run) -> Artifact:
        from mlflow.entities import Metric, Param

        if run not in self._begun:
            self._begun[run] = self._start(CELLS, run.name, run.tags, run.started_at)
        # First, since the client reads the whole run to find where its files go.
        file = self._put(CELLS, self._begun[run], "cell", run.file)
        # With one timestamp, a repeated call adds no points.
        points = [Metric(name, value, run.started_at, step) for name, value, step in run.metrics]
        parameters = [Param(*parameter) for parameter in run.parameters.items()]
        self._call(lambda client: client.log_batch(file.run_id, points, parameters))
        return file

    def _start(self, experiment: str, name: str, tags: Mapping[str, str], at: int | None = None) -> str:
        def create(client: Any) -> str:
            return client.create_run(
                self._experiments[experiment].experiment_id, at, dict(tags), name
            ).info.run_id

        try:
            return self._call(create)
        except _Rejected:
            self.prepare()
            return self._call(create)

    def _put(self, experiment: str, run_id: str, name: str, data: bytes) -> Artifact:
        """The path holds the hash, so no upload can replace another's file."""
        sha256 = hashlib.sha256(data).hexdigest()
        artifact = Artifact(run_id, f"{name}-{sha256}.safetensors", sha256)

        def upload(client: Any) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, artifact.path).write_bytes(data)
                client.log_artifact(run_id, str(Path(scratch, artifact.path)))
            # A proxy may have answered the upload with its login page, which is no error to the client.
            if not (listed := _listed(client, artifact)) or listed.file_size not in (None, len(data)):
                raise ConnectionError("a file that was uploaded is not there")

        def write(_client: Any) -> None:
            # Through the client it would not be synced, and in a copied home would go to the original.
            path = self._place(experiment, artifact)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.replace(path, data, sync_folders=3)

        is_ours = self._experiments[experiment].artifact_location.endswith(f"/artifacts/{experiment}")
        self._call(write if self.address.host and is_ours else upload)
        return artifact

    def _place(self, experiment: str, artifact: Artifact) -> Path:
        """Where MLflow keeps it, in a store that is no server."""
        return self._folder() / "artifacts" / experiment / artifact.run_id / "artifacts" / artifact.path

    def _on_disk(self, artifact: Artifact) -> Path | None:
        places = [self._place(name, artifact) for name in (CELLS, SHARED)] if self.address.host else []
        return next(filter(Path.is_file, places), None)

    def has_run(self, run_id: str) -> bool:
        try:
            self._call(methodcaller("get_run", run_id))
        except _Rejected:
            return False
        return True

    def _is_active(self, run_id: str) -> bool:
        """`mlflow gc` would take a deleted run's files, also those that came later."""
        try:
            return self._call(lambda client: client.get_run(run_id).info.lifecycle_stage == "active")
        except _Rejected:
            return False

    def _answers(self) -> bool:
        try:
            self._call(methodcaller("get_experiment_by_name", CELLS))
        except CdtrackError:
            return False
        return True

    def _call(self, call: Callable[[Any], T]) -> T:
        """Sorts failures by who can mend them. One that is not clearly the request's fault is an outage."""
        try:
            return call(self._connected())
        except CdtrackError:
            raise
        except Exception as error:
            response = getattr(error, "response", None)
            status = getattr(response, "status_code", None) or getattr(error, "get_http_status_code", int)()
            if status in (401, 403) or isinstance(error, PermissionError | ImportError):
                raise StoreRefuses(
                    f"MLflow at {self._shown} refuses this machine: {first_line(error)}. Check the credentials; "
                    "a server that is reached by name needs --allowed-hosts."
                ) from error
            is_full = self.address.host and any(sign in str(error) for sign in _SQLITE_CANNOT_WRITE)
            if (
                status == 413
                or is_full
                or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
            ):
                raise StoreRefuses(
                    f"A file for MLflow at {self._shown} finds no room: {first_line(error)}. Free this machine's "
                    "disk (TMPDIR too), or raise the proxy's limit on a request's size."
                ) from error
            if getattr(error, "error_code", None) in _REJECTIONS:
                raise _Rejected(first_line(error)) from error
            down = StoreDown(f"MLflow at {self._shown} does not answer: {first_line(error)}.")
            down.store_answers = self._answers
            raise down from error

    @property
    def _shown(self) -> str:
        return scrub(self.address.uri)

    def _connected(self) -> Any:
        if self._client is None and self.address.host:
            file = self.address.sqlite_file
            connect = local_client.Detached if self._detached and file else local_client.connect
            self._client = connect(backend_uri(self.address), self._folder(), file)
        elif self._client is None:
            from mlflow import MlflowClient

            self._client = MlflowClient(self.address.uri)
        return self._client

    def _folder(self) -> Path:
        return self.address.sqlite_file.parent if self.address.sqlite_file else folder("mlflow")

    def _experiment(self, name: str, client: Any) -> Any:
        if found := client.get_experiment_by_name(name):
            return found
        # Without a location, a database store would use ./mlruns of whoever came first.
        location = (self._folder() / "artifacts" / name).as_uri() if self.address.host else None
        try:
            return client.get_experiment(client.create_experiment(name, location))
        except Exception:
            # Another worker may have been first.
            if found := client.get_experiment_by_name(name):
                return found
            raise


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
            except (Damaged, StoreDown, StoreRefuses) as error:
                # No other store can have it then, whether or not those answer.
                if (
                    isinstance(error, Lost)
                    and len(self._stores) + len(self._elsewhere) > 1
                    and store.has_run(artifact.run_id)
                ):
                    raise
                errors.append(error)
        if errors and not isinstance(errors[0], Damaged):
            raise errors[0]
        if silent := [error for error in errors if not isinstance(error, Damaged)]:
            # It may have been shut down for good, so nobody should wait for it.
            raise CdtrackError(f"The artifact {artifact.path} may be in an earlier store. {silent[0]}")
        if self._elsewhere:
            raise Damaged(
                f"The artifact {artifact.path} is damaged, or in the store on the disk of {self._elsewhere[0]}. "
                "Read it there."
            )
        raise errors[0]

    def delete(self, files: Sequence[Artifact], runs: Sequence[str]) -> int:
        """Gives how many files it could not."""
        for store in self._stores:
            with suppress(StoreDown, StoreRefuses):
                files = store.delete(files, runs)
        return len(files)


def _listed(client: Any, artifact: Artifact) -> Any:
    return next((file for file in client.list_artifacts(artifact.run_id) if file.path == artifact.path), None)


def backend_uri(address: Address) -> str:
    """A role's tables go to the schema of its own name, if there is one. In ours, MLflow's would collide."""
    if not address.uri.startswith("postgresql") or (url := sa.make_url(address.uri)).username != "cdtrack":
        return address.uri
    options = f"-csearch_path=public {url.query.get('options', '')}".strip()
    return url.update_query_dict({"options": options}).render_as_string(hide_password=False)
