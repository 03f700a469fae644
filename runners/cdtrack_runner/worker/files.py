"""All of a worker's calls to MLflow. Each waits for as long as MLflow is down."""

import tempfile
from collections.abc import Mapping, Sequence

import safetensors.torch
import sqlalchemy as sa
import torch
from torch import Tensor

from cdtrack.db import lost
from cdtrack.domain.store import Address, Artifact
from cdtrack.tracking import artifacts
from cdtrack.tracking.cell_run import CellRun
from cdtrack.tracking.errors import Lost
from cdtrack_runner.worker import retry


def serialised(tensors: Mapping[str, Tensor]) -> bytes:
    # Copied, since safetensors refuses views and shared memory.
    return safetensors.torch.save(
        {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
    )


class Files:
    def __init__(self, database: sa.Engine, current: Address, history: Sequence[Address]) -> None:
        """Writes to the `current` MLflow store, and reads from any in the database's `history`."""
        self._database = database
        self._store = artifacts.Store(current, detached=True)
        self._archive = artifacts.Archive(history)

    def prepare_to_write(self) -> None:
        retry.mlflow(self._store.prepare)

    def upload(self, name: str, tensors: Mapping[str, Tensor]) -> Artifact:
        """Uploads a file that several cells share, such as a dictionary."""
        return retry.mlflow(self._store.put_shared, name, serialised(tensors))

    def download(self, file: Artifact, mapped: bool = False) -> dict[str, Tensor]:
        """The file's tensors. If `mapped`, they are memory-mapped from a temporary file, and so may outgrow memory.

        A file that MLflow no longer has intact raises `Lost`. The loss is recorded first, so that some worker makes
        the file again.
        """
        try:
            data = retry.mlflow(self._archive.get, file)
        except Lost as error:
            lost.record(self._database, file, str(error))
            raise
        if not mapped:
            return safetensors.torch.load(data)
        with tempfile.NamedTemporaryFile(prefix="cdtrack-") as copy:
            copy.write(data)
            copy.flush()
            return safetensors.torch.load_file(copy.name)

    def is_intact(self, file: Artifact) -> bool:
        try:
            retry.mlflow(self._archive.get, file)
        except Lost:
            return False
        return True

    def recover(self, file: Artifact, remade: Artifact | None = None) -> bool:
        """Takes a file off the list of lost files if it is back, and returns whether it is.

        It is back if the newly uploaded `remade` has exactly the same bytes, or if the original can be read again.
        """
        # A path contains its file's SHA-256, so equal paths mean equal bytes.
        if remade and remade.path == file.path:
            run_id = remade.run_id
        elif self.is_intact(file):
            run_id = file.run_id
        else:
            return False
        lost.record_found(self._database, file, run_id)
        return True

    def start_runs(self, runs: Sequence[CellRun]) -> list[Artifact]:
        """Makes an MLflow run for each cell, uploads its file, and leaves the run RUNNING. Returns the files."""
        return retry.mlflow(self._store.open_cells, runs)

    def end_runs(self, statuses: Mapping[str, str]) -> None:
        retry.mlflow(self._store.end_runs, statuses)

    def running_runs(self, experiment: str, tags: Mapping[str, str]) -> dict[str, dict[str, str]]:
        """The RUNNING runs that have these tags: all their tags, by run id."""
        return retry.mlflow(self._store.open_runs, tags, experiment)
