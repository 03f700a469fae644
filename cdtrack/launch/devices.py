"""This machine's GPUs as a worker will see them. A child process asks torch, which this package never imports."""

import json
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from cdtrack.domain.errors import CdtrackError, scrub

_ASK = """
import json, torch
gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.is_available() and torch.cuda.device_count())]
print(json.dumps([[f"cuda:{number}", gpu.name, gpu.total_memory] for number, gpu in enumerate(gpus)]))
"""
_ASK_WHY = """
import json
from cdtrack_runner.worker.device import why_no_gpu
print(json.dumps(why_no_gpu()))
"""


@dataclass(frozen=True)
class Gpu:
    device: str
    name: str
    memory: int  # bytes


def gpus() -> list[Gpu]:
    return [Gpu(*fields) for fields in _answer(_ASK)]


def why_no_gpu() -> str | None:
    return _answer(_ASK_WHY)


def _answer(script: str) -> Any:
    asked = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2] or f"exit status {asked.returncode}"
        raise CdtrackError(f"torch cannot list the GPUs: {scrub(cause)}. Check its build against the driver.")
    return json.loads(asked.stdout.splitlines()[-1])
