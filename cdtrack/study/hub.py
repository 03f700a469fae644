"""Requests to the Hugging Face hub, and its errors in a user's words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from cdtrack.domain.errors import CdtrackError, first_line

TIMEOUT = 60


def download(repo: str, revision: str, name: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))


def dataset_commit(repo: str, revision: str) -> str | None:
    """None when offline."""
    if constants.HF_HUB_OFFLINE:
        return None
    with hub_errors(f"The data set {repo} at {revision}"):
        return huggingface_hub.HfApi().dataset_info(repo, revision=revision, timeout=TIMEOUT).sha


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
