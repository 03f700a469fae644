"""Tensors' way to and from the store. A file that is found lost is recorded, so that some worker makes it again."""

import tempfile
from collections.abc import Mapping

import safetensors.torch
import sqlalchemy as sa
import torch
from torch import Tensor

from cdtrack.db import lost
from cdtrack.domain.store import Artifact
from cdtrack.tracking import artifacts
from cdtrack_runner.worker import retry


def serialised(tensors: Mapping[str, Tensor]) -> bytes:
    # Copied, since safetensors refuses views and shared memory.
    return safetensors.torch.save(
        {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
    )


class SharedFiles:
    def __init__(self, database: sa.Engine, store: artifacts.Store, archive: artifacts.Archive) -> None:
        self._database, self._store, self._archive = database, store, archive

    def upload(self, name: str, tensors: Mapping[str, Tensor]) -> Artifact:
        return retry.mlflow(self._store.put_shared, name, serialised(tensors))

    def download(self, file: Artifact, mapped: bool = False) -> dict[str, Tensor]:
        """If `mapped`, from a temporary file, for tensors that together may be larger than memory."""
        try:
            data = retry.mlflow(self._archive.get, file)
        except artifacts.Lost as error:
            retry.database(lost.record, self._database, file, str(error))
            raise
        if not mapped:
            return safetensors.torch.load(data)
        with tempfile.NamedTemporaryFile(prefix="cdtrack-") as copy:
            copy.write(data)
            copy.flush()
            return safetensors.torch.load_file(copy.name)

    def is_there(self, file: Artifact) -> bool:
        try:
            retry.mlflow(self._archive.get, file)
        except artifacts.Lost:
            return False
        return True

    def is_back(self, file: Artifact, replacement: Artifact | None = None) -> bool:
        """Whether a lost file is there after all, or `replacement` is the very same. Either is recorded."""
        if not (replacement and replacement.path == file.path):
            if not self.is_there(file):
                return False
            replacement = file
        retry.database(lost.found, self._database, file, replacement.run_id)
        return True

    def supersede(self, artifact_id: int) -> int:
        """Gives how many cells went back to the queue."""
        runs = retry.database(lost.supersede, self._database, artifact_id)
        retry.mlflow(self._store.end_runs, dict.fromkeys(runs, "KILLED"))
        return len(runs)
