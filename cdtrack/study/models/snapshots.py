"""The files of a model: a folder, or one commit of a hub repository."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from safetensors import safe_open

from cdtrack.domain.errors import CdtrackError
from cdtrack.study.hub import TIMEOUT, download, hub_errors, patiently


class Incomplete(CdtrackError):
    """A checkpoint or a training run that may still be being written."""


@dataclass(frozen=True)
class Snapshot:
    label: str  # for messages
    location: str  # the folder or the repository
    sizes: Mapping[str, int | None]  # by file name; None if the hub's listing does not say
    commit: str | None = None
    hashes: Mapping[str, str | None] = field(default_factory=dict)  # as far as the hub gives them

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
            return patiently(huggingface_hub.get_hf_file_metadata, url, timeout=TIMEOUT).size

    def tensor_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """From a safetensors file's header alone."""
        if self.is_remote:
            with hub_errors(self.label):
                header = patiently(
                    huggingface_hub.HfApi().parse_safetensors_file_metadata,
                    self.location,
                    name,
                    revision=self.commit,
                    timeout=TIMEOUT,
                )
            return {key: tuple(tensor.shape) for key, tensor in header.tensors.items()}
        with safe_open(self.file(name), "numpy") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118 - no dict

    @property
    def is_remote(self) -> bool:
        """Whether `file` would have to download the weights."""
        return bool(self.commit) and not constants.HF_HUB_OFFLINE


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
            # The cache links each name to a file that is called after its hash.
            links = {path.name: path.resolve().name for path in cached.iterdir() if path.is_symlink()}
            return Snapshot(label, repo, _sizes(cached), cached.name, links)
        info = patiently(
            huggingface_hub.HfApi().model_info, repo, revision=revision, files_metadata=True, timeout=TIMEOUT
        )
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        if anchor in sizes:
            # By name, so that the cache learns the revision's commit for use offline.
            download(repo, revision, anchor)
        hashes = {
            file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in info.siblings or ()
        }
        return Snapshot(label, repo, sizes, info.sha, hashes)


def _sizes(folder: Path) -> dict[str, int | None]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
