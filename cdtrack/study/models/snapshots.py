"""The files of a model: a folder, or one commit of a hub repository."""

import pickletools
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from safetensors import safe_open

from cdtrack.domain.errors import CdtrackError
from cdtrack.study.hub import TIMEOUT, download, hub_errors


class Incomplete(CdtrackError):
    """A checkpoint or a training run that may still be being written."""


@dataclass(frozen=True)
class Snapshot:
    label: str  # for messages
    location: str  # the folder or the repository
    sizes: Mapping[str, int | None]  # by file name; None if the hub's listing does not say
    commit: str | None = None

    def file(self, name: str) -> Path:
        """Downloads it if need be."""
        if self.commit is None:
            return Path(self.location) / name
        with hub_errors(self.label):
            return download(self.location, self.commit, name)

    def size(self, name: str) -> int | None:
        if self.sizes[name] is not None:
            return self.sizes[name]
        with hub_errors(self.label):
            url = huggingface_hub.hf_hub_url(self.location, name, revision=self.commit)
            return huggingface_hub.get_hf_file_metadata(url, timeout=TIMEOUT).size

    def tensor_names(self, name: str) -> list[str] | None:
        """Without reading the weights. None if they cannot be known that way."""
        if self.commit and not constants.HF_HUB_OFFLINE:
            if not name.endswith(".safetensors"):
                return None
            with hub_errors(self.label):
                header = huggingface_hub.HfApi().parse_safetensors_file_metadata(
                    self.location, name, revision=self.commit, timeout=TIMEOUT
                )
            return list(header.tensors)
        if name.endswith(".safetensors"):
            with safe_open(self.file(name), "numpy") as file:
                return list(file.keys())
        if not zipfile.is_zipfile(self.file(name)):
            return None
        with zipfile.ZipFile(self.file(name)) as archive:
            # Listing a pickle's instructions runs none of them.
            pickles = [archive.read(inner) for inner in archive.namelist() if inner.endswith("/data.pkl")]
        words = (word for pickle in pickles for _, word, _ in pickletools.genops(pickle))
        return [word for word in words if isinstance(word, str) and word.endswith((".weight", ".bias"))]


def of_folder(folder: Path) -> Snapshot:
    if not folder.is_dir():
        raise Incomplete(f"There is no folder {folder}. Check the path, which is relative to the study file.")
    return Snapshot(str(folder), str(folder), _sizes(folder))


def of_repository(repo: str, revision: str, anchor: str = "config.json") -> Snapshot:
    """Pins the revision to its commit. `anchor` is a file that it must have."""
    label = f"{repo} at {revision}"
    with hub_errors(label):
        if constants.HF_HUB_OFFLINE:
            cached = download(repo, revision, anchor).parent
            label = f"the cached copy of {label} (HF_HUB_OFFLINE is set)"
            return Snapshot(label, repo, _sizes(cached), cached.name)
        info = huggingface_hub.HfApi().model_info(
            repo, revision=revision, files_metadata=True, timeout=TIMEOUT
        )
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        if anchor in sizes:
            # By name, so that the cache learns the revision's commit for use offline.
            download(repo, revision, anchor)
        return Snapshot(label, repo, sizes, info.sha)


def _sizes(folder: Path) -> dict[str, int | None]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
