"""The device that a worker computes on, and its share of that device."""

import logging
import os
import shutil
import time
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from cdtrack.domain.catalogue import METHOD_VERSION
from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack_runner.engine import kernels

log = logging.getLogger(__name__)

_THREADS = torch.get_num_threads()
# The environment variables through which a scheduler or a user gives a process GPUs, and the values that mean "none".
_GPU_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES")
_NO_GPUS = ("", "-1", "NoDevFiles")
_CPU_BUILD = "this build of torch has no CUDA"
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def has_gpu() -> bool:
    return torch.cuda.is_available()


def choose(name: str | None) -> torch.device:
    """The device of that name; by default the first GPU, or else the CPU."""
    if not name and not torch.cuda.is_available():
        _check_fallback_to_cpu()
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.lower().partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    # `device_count` asks the driver, and so also counts GPUs that this build of torch cannot start.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if kind == "cuda" and (index or "0").isdecimal() and int(index or 0) < gpus:
        # Measures are float32 throughout, whatever the machine's default.
        torch.set_float32_matmul_precision("highest")
        return torch.device("cuda", int(index or 0))
    known = ", ".join(["cpu", *(f"cuda:{number}" for number in range(gpus))])
    cause = f": {why}" if kind == "cuda" and not gpus and (why := why_no_gpu()) else ""
    raise CdtrackError(f"There is no device {name!r} on this machine{cause}. Use one of: {known}.")


def choose_several(names: str | None) -> list[torch.device]:
    """The devices of a list such as "cuda:0,1" or "cuda:0,cuda:1"."""
    first, *others = (name.strip() for name in (names or "").split(","))
    devices = [
        choose(first),
        *(choose(name if name[:1].isalpha() else f"cuda:{name or ','}") for name in others),
    ]
    if others and (len(set(devices)) < len(devices) or any(device.type != "cuda" for device in devices)):
        raise CdtrackError(f"The devices {names!r} must be different GPUs, as in cuda:0,1.")
    return devices


def _check_fallback_to_cpu() -> None:
    """Raises if this worker was given a GPU, and warns if the machine seems to have one."""
    cause = why_no_gpu()
    for variable in _GPU_VARIABLES:
        if os.environ.get(variable, "") not in _NO_GPUS:
            raise CdtrackError(
                f"{variable} gives this worker a GPU, which it cannot use: {cause or _CPU_BUILD}. "
                "Mend that, or pass --device cpu."
            )
    if cause:
        log.warning("Running on the CPU: %s. --device cpu does so without this warning.", cause)


def why_no_gpu() -> str | None:
    """Why torch cannot use a GPU. None if it can, or if nothing suggests that this machine has one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        return None
    if torch.version.cuda is None:
        return _CPU_BUILD if shutil.which("nvidia-smi") else None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return f"torch is built for CUDA {torch.version.cuda}, and says: {first_line(error)}"
    return None


def make_current(device: torch.device) -> None:
    """Otherwise libraries that use the current device would take memory on the first GPU too."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def default_memory(device: torch.device) -> int:
    """The bytes that a worker may use: nearly all that is free on a GPU, and half on a CPU, which other programs need too."""
    if device.type == "cuda":
        return int(0.9 * torch.cuda.mem_get_info(device)[0])
    return min([psutil.virtual_memory().available, *_cgroup_limits(), *_slurm_limits()]) // 2


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and of all above it. Slurm sets one on the job, and none on its tasks."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, names = _CGROUPS, ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            root, names = _CGROUPS / "memory", ["memory.limit_in_bytes"]
        else:
            continue
        # A container may see only its own cgroup, mounted as the root, so folders of the path can be missing.
        own = Path(path.lstrip("/"))
        for file in (root / folder / name for folder in (own, *own.parents) for name in names):
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)


def _slurm_limits() -> Iterator[int]:
    """A cluster without cgroups measures a job's memory now and then, and kills it if that exceeds what it asked for."""

    def number(variable: str) -> int:
        return int(value) if (value := os.environ.get(variable, "")).isdecimal() else 0

    for_cpus = number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    # Slurm counts in MiB, and 0 means all that the node has.
    return (mebibytes * 2**20 for mebibytes in (number("SLURM_MEM_PER_NODE"), for_cpus) if mebibytes)


@cache
def matmul_rate(device: torch.device) -> float:
    """The device's speed in float32 operations a second, from the quickest of a few matrix products."""
    square, times = torch.ones((768 if device.type == "cpu" else 4096,) * 2, device=device), []
    for _ in range(6):
        start = time.perf_counter()
        # Reading a number of the result waits until a GPU has finished.
        float(kernels.linear(square, square)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * len(square) ** 3 / min(times)


def side_by_side(device: torch.device) -> int:
    """How many workers can share the device: on a CPU one for each core, unless OMP_NUM_THREADS is set, and otherwise 1."""
    return _THREADS if device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ else 1


def share_cores(neighbours: float) -> None:
    """Sets torch's threads to this worker's share of the cores.

    With more threads than cores, all workers would be several times slower.
    `neighbours` is the mean number of other busy workers on each of this worker's cores.
    """
    threads = max(1, int(_THREADS / (neighbours + 1)))
    if "OMP_NUM_THREADS" not in os.environ and threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def versions() -> dict[str, str]:
    return {
        "method": str(METHOD_VERSION),
        **{name: version(name) for name in ("cdtrack", "torch", "transformers")},
    }
