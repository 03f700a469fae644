"""The files of a model: a folder, or one commit of a hub repository."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from cdtrack.errors import CdtrackError, first_line


@dataclass(frozen=True)
class Snapshot:
    label: str  # for messages
    location: str  # the folder or the repository
    sizes: Mapping[str, int | None]  # by file name
    commit: str | None = None

    def file(self, name: str) -> Path:
        """Downloads it if need be."""
        if self.commit is None:
            return Path(self.location) / name
        with _hub_errors(self.label):
            return download(self.location, self.commit, name)


def download(repo: str, revision: str, name: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))


def of_folder(folder: Path) -> Snapshot:
    if not folder.is_dir():
        raise CdtrackError(
            f"There is no folder {folder}. Check the path, which is relative to the study file."
        )
    return Snapshot(str(folder), str(folder), _sizes(folder))


def of_repository(repo: str, revision: str, anchor: str = "config.json") -> Snapshot:
    """Pins the revision to its commit. `anchor` is a file that it must have."""
    label = f"{repo} at {revision}"
    with _hub_errors(label):
        if constants.HF_HUB_OFFLINE:
            cached = download(repo, revision, anchor).parent
            return Snapshot(f"the cached copy of {label}", repo, _sizes(cached), cached.name)
        info = huggingface_hub.HfApi().model_info(repo, revision=revision, files_metadata=True)
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        if anchor in sizes:
            # By name, so that the cache learns the revision's commit for use offline.
            download(repo, revision, anchor)
        return Snapshot(label, repo, sizes, info.sha)


def _sizes(folder: Path) -> dict[str, int | None]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}


def is_out_of_reach(error: BaseException) -> bool:
    """Whether asking again from this machine is pointless. The hub answers alike for private and missing."""
    statuses = {
        getattr(getattr(one, "response", None), "status_code", None) for one in (error, error.__cause__)
    }
    return constants.HF_HUB_OFFLINE or bool(statuses & {401, 403, 404})


@contextmanager
def _hub_errors(label: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise CdtrackError(f"{label}: that is no repository name. For a folder, use `path`.") from None
    except errors.RevisionNotFoundError:
        raise CdtrackError(f"{label}: the repository has no such revision. Check `checkpoints`.") from None
    except errors.GatedRepoError:
        raise CdtrackError(
            f"{label} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except Exception as error:
        if constants.HF_HUB_OFFLINE:
            cause = "is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or download the model first"
        elif is_out_of_reach(error):
            cause = "does not exist, or is private. Check the name, or run `hf auth login`"
        else:
            cause = f"cannot be fetched: {first_line(error)}. Check the network, or set HF_HUB_OFFLINE=1 to use the cache"
        raise CdtrackError(f"{label} {cause}.") from error
