"""The device that a worker computes on, and its share of that device."""

import os
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from cdtrack.domain.catalogue import METHOD_VERSION
from cdtrack.domain.errors import CdtrackError

_THREADS = torch.get_num_threads()
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.lower().partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if kind == "cuda" and (index or "0").isdecimal() and int(index or 0) < gpus:
        # Measures are float32 throughout, whatever the machine's default.
        torch.set_float32_matmul_precision("highest")
        return torch.device("cuda", int(index or 0))
    known = ", ".join(["cpu", *(f"cuda:{number}" for number in range(gpus))])
    raise CdtrackError(f"There is no device {name!r} on this machine. Use one of: {known}.")


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def default_memory(device: torch.device) -> int:
    """Nearly all that is free on a GPU; half on a CPU, which other programs need too."""
    if device.type == "cuda":
        return int(0.9 * torch.cuda.mem_get_info(device)[0])
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    available = psutil.virtual_memory().available
    return min(available, int(limit) if limit.isdecimal() else available) // 2


def share_cores(neighbours: int) -> None:
    """More threads than cores makes every worker on the machine several times slower."""
    threads = max(1, _THREADS // (neighbours + 1))
    if "OMP_NUM_THREADS" not in os.environ and threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def versions() -> dict[str, str]:
    return {
        "method": str(METHOD_VERSION),
        **{name: version(name) for name in ("cdtrack", "torch", "transformers")},
    }
