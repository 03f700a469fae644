"""Every benchmark in turn, each in a process of its own: python -m benchmarks [STUDY.toml]

The study is the one to time from end to end; without one, the demo's.
"""

import subprocess
import sys

STUDY = [*sys.argv[1:2], "--hook"] if sys.argv[1:] else []
PARTS = (
    "step",
    "worker_step",
    "operations",
    "fisher",
    "positions",
    "dictionaries",
    "topk",
    "autoencoder",
    "precision",
    "rounding",
    "memory",
    "scaling",
    "study",
    "tasks",
    "circuits",
    "search",
    "known_answers",
    "task_rows",
    "estimates",
    "startup",
    "claims",
    "runs",
    "sources",
    "views",
    "dashboard",
    "first_run",
)

failed = []
for part in PARTS:
    print(f"\n== {part}", flush=True)
    if subprocess.run(
        [sys.executable, "-m", f"benchmarks.{part}", *(STUDY if part == "study" else [])]
    ).returncode:
        failed.append(part)
sys.exit(f"Failed, or missed a target: {', '.join(failed)}" if failed else 0)
