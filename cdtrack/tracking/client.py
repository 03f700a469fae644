"""Calls to one MLflow store, and its files: on this machine's disk, or through MLflow."""

import errno
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from cdtrack.domain import files
from cdtrack.domain.errors import CdtrackError, first_line, scrub
from cdtrack.domain.home import folder
from cdtrack.domain.store import Address
from cdtrack.tracking import local_client
from cdtrack.tracking.errors import Rejected, StoreDown, StoreRefuses

T = TypeVar("T")

# The two experiments: one has a run for each cell, and the other holds the files that cells share.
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
# A server passes a whole file to or from its bucket before it answers. It gets a further second for this many bytes.
_SLOWEST_BYTES_PER_SECOND = 2**18
# boto3 and MLflow wrap a bucket's error in others that keep only its text.
_BUCKET_REFUSES = re.compile(
    r"An error occurred \((AccessDenied|AllAccessDisabled|ExpiredToken|InvalidAccessKeyId|InvalidToken|SignatureDoesNotMatch|403)\)"
    r"|Unable to locate credentials|Partial credentials found|Error when retrieving (token|credentials) from"
)
_SQLITE_CANNOT_WRITE = ("database or disk is full", "readonly database")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_REJECTIONS = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "INVALID_STATE")

_long_transfer = threading.Lock()


def environment() -> dict[str, str]:
    """The variables that MLflow needs, in this process or a child. What the user has set stays."""
    return {name: os.environ.get(name, value) for name, value in _ENVIRONMENT.items()}


def start_ahead(address: Address) -> None:
    """For a command that will soon run a worker: starts the process that calls a SQLite store."""
    if address.sqlite_file:
        os.environ.update(environment())
        local_client.start_ahead()


def backend_uri(address: Address) -> str:
    """PostgreSQL puts a role's tables in the schema of its own name. In ours, MLflow's tables would collide."""
    if not address.uri.startswith("postgresql") or (url := sa.make_url(address.uri)).username != "cdtrack":
        return address.uri
    options = f"-csearch_path=public {url.query.get('options', '')}".strip()
    return url.update_query_dict({"options": options}).render_as_string(hide_password=False)


@contextmanager
def _time_for(size: int | None) -> Iterator[None]:
    """Lengthens MLflow's timeout for a file of this size. Its client takes one only from the environment."""
    name = "MLFLOW_HTTP_REQUEST_TIMEOUT"
    if not (further := (size or 0) // _SLOWEST_BYTES_PER_SECOND):
        yield
        return
    # The lock keeps one thread from taking another's longer timeout for the usual one.
    with _long_transfer:
        usual = environment()[name]
        os.environ[name] = str(int(usual) + further)
        try:
            yield
        finally:
            os.environ[name] = usual


class Client:
    """Any method may raise StoreDown, and is then safe to repeat."""

    def __init__(self, address: Address, detached: bool = False) -> None:
        os.environ.update(environment())
        self.address, self._detached = address, detached
        self._mlflow: Any = None
        self._experiments: dict[str, Any] = {}

    def __str__(self) -> str:
        return scrub(self.address.uri)

    def call(self, call: Callable[[Any], T], may_create: bool = False) -> T:
        """Runs `call` on an MlflowClient. MLflow makes a missing SQLite store anew, which only `may_create` allows."""
        if (file := self.address.sqlite_file) and not may_create and not file.exists():
            raise self.away()
        try:
            return call(self._connected())
        except CdtrackError:
            raise
        except Exception as error:
            raise self._sorted(error) from error

    def away(self) -> StoreDown:
        return StoreDown(
            f"The files of the MLflow store {self} are not there, so a disk may not be mounted. "
            "If they are lost for good, run `cdtrack db mlflow --start-afresh`."
        )

    def experiment(self, name: str) -> Any:
        """None if the store has no such experiment yet."""
        if not self._experiments.get(name):
            self._experiments[name] = self.call(methodcaller("get_experiment_by_name", name))
        return self._experiments[name]

    def create_experiment(self, name: str) -> Any:
        """Gives the experiment as it is now, whoever has created it."""

        def create(mlflow: Any) -> Any:
            if existing := mlflow.get_experiment_by_name(name):
                return existing
            # Without a location, a database store would use ./mlruns of whoever came first.
            location = (self._folder() / "artifacts" / name).as_uri() if self.address.host else None
            try:
                return mlflow.get_experiment(mlflow.create_experiment(name, location))
            except Exception:
                # Another worker may have been first.
                if existing := mlflow.get_experiment_by_name(name):
                    return existing
                raise

        self._experiments[name] = self.call(create, may_create=True)
        return self._experiments[name]

    def create_run(self, experiment: str, name: str, tags: Mapping[str, str], at: int | None = None) -> str:
        experiment_id = self.experiment(experiment).experiment_id
        return self.call(methodcaller("create_run", experiment_id, at, dict(tags), name)).info.run_id

    def find_runs(self, experiment: str, tags: Mapping[str, str], status: str | None = None) -> list[Any]:
        if not (searched := self.experiment(experiment)):
            return []
        conditions = [f"tags.`{key}` = '{value}'" for key, value in tags.items()]
        conditions += [f"attributes.status = '{status}'"] if status else []
        return self.call(methodcaller("search_runs", [searched.experiment_id], " AND ".join(conditions)))

    def run(self, run_id: str) -> Any:
        """None if the store has no such run."""
        try:
            return self.call(methodcaller("get_run", run_id))
        except Rejected:
            return None

    def delete_run(self, run_id: str) -> bool:
        """Whether the run is this store's."""
        if not (run := self.run(run_id)) or run.info.lifecycle_stage != "active":
            return bool(run)
        if self.own_folder and not run.info.artifact_uri.startswith(f"{self._folder().as_uri()}/"):
            # This store is a copy, and the run still names the original's folder, which `mlflow gc` would empty.
            self.call(methodcaller("set_terminated", run_id, "KILLED"))
        else:
            self.call(methodcaller("delete_run", run_id))
        return True

    @property
    def own_folder(self) -> Path | None:
        """The folder of a store that is no server, if cdtrack chose it.

        cdtrack writes and deletes there by itself. MLflow would not sync the files, and in a copy of the store it
        would go to the original's folder, whose path it has recorded.
        """
        experiment = self.experiment(SHARED) if self.address.host else None
        is_ours = experiment and experiment.artifact_location.endswith(f"/artifacts/{SHARED}")
        return self._folder() / "artifacts" if is_ours else None

    def list_files(self, run_id: str) -> dict[str, int | None]:
        """The run's files, with their sizes where the store tells them."""
        if self.own_folder:
            paths = [path for place in self._run_folders(run_id) for path in place.glob("[!.]*")]
            return dict.fromkeys(path.name for path in paths)
        try:
            return {file.path: file.file_size for file in self.call(methodcaller("list_artifacts", run_id))}
        except Rejected:
            return {}

    def has_file(self, run_id: str, name: str) -> bool:
        return bool(self._on_disk(run_id, name)) or (not self.own_folder and name in self.list_files(run_id))

    def read(self, run_id: str, name: str) -> bytes | None:
        """None if the file is not there."""

        def download(mlflow: Any) -> bytes | None:
            # Listed first, since a download raises alike for a file that is missing and for a server that is down.
            sizes = {file.path: file.file_size for file in mlflow.list_artifacts(run_id)}
            if name not in sizes:
                return None
            with tempfile.TemporaryDirectory() as scratch, _time_for(sizes[name]):
                return Path(mlflow.download_artifacts(run_id, name, scratch)).read_bytes()

        try:
            # From the disk, it needs no connection, and so no right to write.
            return path.read_bytes() if (path := self._on_disk(run_id, name)) else self.call(download)
        except (Rejected, FileNotFoundError):
            return None

    def write(self, experiment: str, run_id: str, name: str, data: bytes) -> None:
        def to_disk(_mlflow: Any) -> None:
            path = self._folder() / "artifacts" / experiment / run_id / "artifacts" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            files.replace(path, data, sync_folders=3)

        def upload(mlflow: Any) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, name).write_bytes(data)
                with _time_for(len(data)):
                    mlflow.log_artifact(run_id, str(Path(scratch, name)))
            # A proxy may have answered the upload with its login page, which is no error to MLflow's client.
            if self.list_files(run_id).get(name, -1) not in (None, len(data)):
                raise ConnectionError("a file that was uploaded is not there")

        try:
            self.call(to_disk if self.own_folder else upload)
        except StoreDown as down:
            # A server whose bucket refuses it answers an upload with a bare 500, but a listing with the cause.
            if "500 error responses" in str(down.__cause__):
                with suppress(StoreDown):
                    self.list_files(run_id)
            raise

    def remove(self, run_id: str, name: str) -> bool:
        """Whether the file was there."""

        def through_mlflow(mlflow: Any) -> None:
            from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

            place = mlflow.get_run(run_id).info.artifact_uri
            get_artifact_repository(place, tracking_uri=self.address.uri).delete_artifacts(name)

        if not self.has_file(run_id, name):
            return False
        path = self._on_disk(run_id, name)
        self.call((lambda _: path.unlink(missing_ok=True)) if path else through_mlflow)
        return True

    def _run_folders(self, run_id: str) -> list[Path]:
        experiments = (CELLS, SHARED) if self.address.host else ()
        return [self._folder() / "artifacts" / name / run_id / "artifacts" for name in experiments]

    def _on_disk(self, run_id: str, name: str) -> Path | None:
        return next(filter(Path.is_file, (place / name for place in self._run_folders(run_id))), None)

    def _folder(self) -> Path:
        return self.address.sqlite_file.parent if self.address.sqlite_file else folder("mlflow")

    def _connected(self) -> Any:
        if self._mlflow is None and self.address.host:
            file = self.address.sqlite_file
            connect = local_client.Detached if self._detached and file else local_client.connect
            self._mlflow = connect(backend_uri(self.address), self._folder(), file)
        elif self._mlflow is None:
            from mlflow import MlflowClient

            self._mlflow = MlflowClient(self.address.uri)
        return self._mlflow

    def _answers(self) -> bool:
        try:
            self.call(methodcaller("get_experiment_by_name", CELLS))
        except CdtrackError:
            return False
        return True

    def _sorted(self, error: Exception) -> CdtrackError:
        """A failure that is not clearly the request's fault is an outage."""
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", None) or getattr(error, "get_http_status_code", int)()
        text = str(error)
        # A failed listing leaves the bucket's code out of its own message.
        if _BUCKET_REFUSES.search(f"{text} {error.__context__}") or (
            status in (401, 403) and "in s3:" in text
        ):
            return StoreRefuses(
                f"The bucket of MLflow at {self} refuses access: {scrub(' '.join(text.split())).rstrip('.')}. Check the S3 "
                "credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE) and their rights: "
                "the server's if files travel through it, and otherwise this machine's."
            )
        if status == 401:
            return StoreRefuses(
                f"MLflow at {self} needs a login. Put your user name and password in ~/.mlflow/credentials."
            )
        if status == 403 or isinstance(error, PermissionError | ImportError):
            return StoreRefuses(
                f"MLflow at {self} refuses this machine: {first_line(error)}. Check the credentials; "
                "a server that is reached by name needs --allowed-hosts."
            )
        is_full = self.address.host and any(sign in str(error) for sign in _SQLITE_CANNOT_WRITE)
        if status == 413 or is_full or getattr(error, "errno", None) in _NO_ROOM:
            return StoreRefuses(
                f"A file for MLflow at {self} finds no room: {first_line(error)}. Free this machine's "
                "disk (TMPDIR too), or raise the proxy's limit on a request's size."
            )
        if getattr(error, "error_code", None) in _REJECTIONS:
            return Rejected(first_line(error))
        down = StoreDown(f"MLflow at {self} does not answer: {first_line(error)}.")
        down.store_answers = self._answers
        return down
