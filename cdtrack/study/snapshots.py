"""The files of a model: a folder, or one commit of a hub repository."""

import pickletools
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from safetensors import safe_open

from cdtrack.errors import CdtrackError, first_line

_TIMEOUT = 60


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
            return huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT).size

    def tensor_names(self, name: str) -> list[str] | None:
        """Without reading the weights. None if they cannot be known that way."""
        if self.commit and not constants.HF_HUB_OFFLINE:
            if not name.endswith(".safetensors"):
                return None
            with hub_errors(self.label):
                header = huggingface_hub.HfApi().parse_safetensors_file_metadata(
                    self.location, name, revision=self.commit, timeout=_TIMEOUT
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


def download(repo: str, revision: str, name: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))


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
            repo, revision=revision, files_metadata=True, timeout=_TIMEOUT
        )
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        if anchor in sizes:
            # By name, so that the cache learns the revision's commit for use offline.
            download(repo, revision, anchor)
        return Snapshot(label, repo, sizes, info.sha)


def dataset_commit(repo: str, revision: str) -> str | None:
    """None when offline."""
    if constants.HF_HUB_OFFLINE:
        return None
    with hub_errors(f"The data set {repo} at {revision}"):
        return huggingface_hub.HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT).sha


def _sizes(folder: Path) -> dict[str, int | None]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}


def is_out_of_reach(error: BaseException) -> bool:
    """Whether asking again from this machine is pointless. The hub answers alike for private and missing."""
    statuses = {
        getattr(getattr(one, "response", None), "status_code", None) for one in (error, error.__cause__)
    }
    return constants.HF_HUB_OFFLINE or bool(statuses & {401, 403, 404})


@contextmanager
def hub_errors(label: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise CdtrackError(
            f"{label}: that is no repository name, such as 'owner/name'. For your own files, use `path`."
        ) from None
    except errors.RevisionNotFoundError:
        raise CdtrackError(
            f"{label}: the repository has no such revision. Use one of its branches, tags or commits."
        ) from None
    except errors.GatedRepoError:
        raise CdtrackError(
            f"{label} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except Exception as error:
        if constants.HF_HUB_OFFLINE:
            cause = "is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or download it first"
        elif is_out_of_reach(error):
            cause = "does not exist, or is private. Check the name, or run `hf auth login`"
        else:
            cause = f"cannot be fetched: {first_line(error)}. Check the network, or set HF_HUB_OFFLINE=1 to use the cache"
        raise CdtrackError(f"{label} {cause}.") from error
