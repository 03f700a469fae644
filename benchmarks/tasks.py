"""A task from enqueue to the last commit: 1,000 prompts on Pythia-70M, 6 layers, SVD and the default objectives.

python -m benchmarks.tasks [--against COMMIT]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks import machine

# isort: split
import click
import huggingface_hub
from torch import Tensor

from benchmarks.study import private_database, run
from cdtrack.study import spec
from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.kernels import linear
from cdtrack_runner.engine.model import head

LEAST_SPEED_UP = 5
REPO = "EleutherAI/pythia-70m"


def seconds_of(commit: str) -> float:
    """That commit's own version of this benchmark, with today's libraries."""
    with tempfile.TemporaryDirectory() as scratch:
        source, installed = Path(scratch, "source"), Path(scratch, "installed")
        subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], source], check=True)
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=source, check=True)
        install = ["pip", "install", "--quiet", "--no-deps", "--target", installed, source]
        subprocess.run([sys.executable, "-m", *install], check=True)
        (source / "benchmarks").rename(installed / "benchmarks")
        command = [sys.executable, "-m", "benchmarks.tasks"]
        printed = subprocess.run(command, cwd=installed, stdout=subprocess.PIPE, text=True).stdout
    click.echo(f"\n{commit}: {printed}")
    if not (timed := re.search(r"cells in (\d+) s", printed)):
        raise click.ClickException(f"The benchmark of {commit} did not finish.")
    return float(timed[1])


@click.command()
@click.option("--against", default="ca3f991", show_default=True, help='A commit, or "" for none.')
def main(against: str) -> None:
    machine.describe()
    huggingface_hub.hf_hub_download(REPO, "model.safetensors")
    models, tasks = {"name": "pythia-70m", "repo": REPO, "layers": 6}, {"builtin": "agreement", "rows": 1000}
    study = spec.Study.model_validate({"name": "tasks", "methods": "svd", "models": models, "tasks": tasks})
    operations = 0

    def counted(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        nonlocal operations
        operations += 2 * values.numel() * len(weight)
        return linear(values, weight, bias)

    with (
        private_database() as engine,
        patch.object(kernels, "linear", counted),
        patch.object(head, "linear", counted),
    ):
        seconds, _ = run(engine, Path("tasks.toml"), study, None)
    click.echo(
        f"Products with the model's weights: {operations / 1e12:.1f} TFLOP, "
        f"which take {operations / machine.matmul_rate():.0f} s at this machine's best rate"
    )
    if against:
        speed_up = seconds_of(against) / seconds
        click.echo(f"{speed_up:.1f} times as fast as {against}")
        if speed_up < LEAST_SPEED_UP:
            sys.exit(f"That misses {LEAST_SPEED_UP} times.")


if __name__ == "__main__":
    main()
