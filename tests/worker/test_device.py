"""A worker that was meant to have a GPU does not take the CPU without a word."""

import pytest
import torch

from cdtrack.domain.errors import CdtrackError
from cdtrack_runner.worker import device

CAUSE = "The NVIDIA driver on your system is too old (found version 11040)"


@pytest.fixture(autouse=True)
def old_driver(monkeypatch):
    """A CUDA build of torch, as it behaves where the driver is too old for it: NVML still counts the GPU."""

    def init():
        raise RuntimeError(f"{CAUSE}.")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, value in {"is_available": lambda: False, "device_count": lambda: 1, "init": init}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"):
        monkeypatch.delenv(name, raising=False)


def test_it_warns_with_the_cause_unless_the_cpu_was_asked_for(database, cdtrack, monkeypatch):
    assert (
        f"Warning: Running on the CPU: torch is built for CUDA 13.0, and says: {CAUSE}"
        in cdtrack("work", "--drain").stderr
    )
    assert "Warning" not in cdtrack("work", "--drain", "--device", "cpu").stderr
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Warning" not in cdtrack("work", "--drain").stderr


@pytest.mark.parametrize(
    ("name", "variable"), [("cuda", None), (None, "SLURM_JOB_GPUS"), (None, "CUDA_VISIBLE_DEVICES")]
)
def test_it_stops_if_a_gpu_was_asked_for_or_allocated(monkeypatch, name, variable):
    if variable:
        monkeypatch.setenv(variable, "0")
    with pytest.raises(CdtrackError, match="driver on your system is too old"):
        device.choose(name)
    assert device.choose("cpu").type == "cpu"


def test_a_build_without_cuda_stops_only_under_an_allocation(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert device.choose(None).type == "cpu"
    monkeypatch.setenv("SLURM_JOB_GPUS", "2")
    with pytest.raises(CdtrackError, match="has no CUDA"):
        device.choose(None)


def test_several_devices_must_be_different_gpus_that_are_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    for names in ("cuda:2,0", "cuda:2, cuda:0"):
        assert device.choose_several(names) == [torch.device("cuda:2"), torch.device("cuda:0")]
    for names in ("cuda:0,0", "cuda:0,3", "cuda:1,", "cpu,1", "cuda:0,cpu", "0,1"):
        with pytest.raises(CdtrackError, match=r"different GPUs|no device"):
            device.choose_several(names)
