"""The estimates of time and memory against what studies then take, one after another in one private database.

python -m benchmarks.estimates [NAME ...]

Each study has a worker in a process of its own. The first estimate has no finished cell to go by.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import machine, real

# isort: split
import click

from benchmarks.study import private_database
from cdtrack.db import estimates, query
from cdtrack.study import enqueue

SMALL = {"tokens": 16, "train": 256, "calibration": 32, "test": 32}
PYTHIA = {"name": "m", "repo": "EleutherAI/pythia-70m", "layers": [1, 4]}
STUDIES: dict[str, dict[str, Any]] = {
    "causal": {"models": PYTHIA, "data": SMALL | {"tokens": 128}, "objectives": "downstream"},
    "all objectives": {
        "models": {"name": "m", "repo": "EleutherAI/pythia-14m", "layers": [3]},
        "data": SMALL,
    },
    "masked": {
        "models": {"name": "m", "repo": "distilbert/distilbert-base-uncased", "layers": [4]},
        "data": SMALL,
        "objectives": ["reconstruction", "downstream"],
    },
    "all positions": {
        "models": PYTHIA | {"positions": "all", "layers": [4]},
        "data": SMALL,
        "objectives": "downstream",
    },
    "task": {
        "models": {"name": "m", "repo": "distilbert/distilgpt2", "layers": [4]},
        "tasks": {"builtin": "agreement", "rows": 400},
        "objectives": "task",
        "penalties": [0.0001, 0.001, 0.01],
    },
    "small cells": {
        "models": {"name": "m", "repo": "EleutherAI/pythia-14m", "layers": [0, 2, 4]},
        "data": SMALL,
        "methods": ["svd", "ica", "nmf", "seminmf"],
        "objectives": ["reconstruction", "downstream"],
    },
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(STUDIES)))
def main(names: tuple[str, ...]) -> None:
    machine.describe()
    click.echo(f"{'':14}{'Took':>8}{'Without history':>17}{'With':>8}{'Peak':>9}{'Least':>8}{'Ample':>8}")
    with tempfile.TemporaryDirectory() as scratch, private_database() as engine:
        text = Path(scratch, "text.jsonl")
        text.write_text("".join(json.dumps(one) + "\n" for one in real.passages(60, 8000)))
        for name in names or STUDIES:
            keys = {"name": name.replace(" ", "-"), "methods": "svd", "mask": {"steps": 32, "batch_size": 8}}
            keys |= STUDIES[name]
            if "data" in keys:
                keys["data"] = keys["data"] | {"sources": [text]}
            foreseen = enqueue.enqueue(engine, keys, dry_run=True)
            enqueue.enqueue(engine, keys)
            with engine.connect() as connection:
                # Never committed.
                connection.exec_driver_sql("UPDATE cdtrack.workers SET matmul_rate = NULL")
                alone = estimates.of_open_cells(connection, keys["name"])[0]
            command = [
                sys.executable,
                "-m",
                "cdtrack",
                "work",
                "--drain",
                "--memory",
                str(foreseen.memory[1] / 1e9),
            ]
            worker = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            peak = os.wait4(worker.pid, 0)[2].ru_maxrss * 1024
            ((took, done),) = query.run(
                engine,
                """SELECT extract(epoch FROM max(ended_at) - min(started_at))::float8, count(*) FILTER (WHERE outcome = 'done')
                   FROM attempts WHERE worker_id = (SELECT max(id) FROM workers)""",
            ).rows
            if done != foreseen.cells:
                raise click.ClickException(f"Only {done} of {foreseen.cells} cells of {name} finished.")
            memory = "".join(f"{one / 1e9:5.1f} GB" for one in (peak, *foreseen.memory))
            click.echo(
                f"{name:14}{took:6.0f} s{alone.seconds:15.0f} s{foreseen.estimate.seconds:6.0f} s {memory}"
            )


if __name__ == "__main__":
    main()
