"""A saved autoencoder of 32,768 concepts on Pythia-70M, under every objective: the worker's memory, and the views' time.

python -m benchmarks.autoencoder [--positions all] [--report FILE]

Its atoms are random. The second checkpoint is the first with a little noise, since only `main` needs to be at hand.
"""

import json
import resource
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import machine, real

# isort: split
import click
import torch
import transformers
from safetensors.torch import save_file

import cdtrack
from benchmarks.study import private_database, run
from cdtrack.domain.catalogue import OBJECTIVES
from cdtrack.domain.thresholds import DEFAULTS
from cdtrack.report import page
from cdtrack.study import spec

REPO, LAYER, K, ACTIVE = "EleutherAI/pythia-70m", 4, 32_768, 32
TARGET_GB = 8


@torch.no_grad()
def prepare(folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype="float32")
    transformers.AutoTokenizer.from_pretrained(REPO).save_pretrained(folder / "run")
    for step in (2, 1):
        model.save_pretrained(folder / f"run/checkpoint-{step}")
        (folder / f"run/checkpoint-{step}/trainer_state.json").write_text("{}")
        for weight in model.parameters():
            weight += 0.02 * weight.std() * torch.randn_like(weight)
    atoms = torch.nn.functional.normalize(torch.randn(K, model.config.hidden_size))
    tensors = {
        "encoder.weight": 0.5 * atoms,
        "encoder.bias": torch.zeros(K),
        "W_dec": atoms,
        "b_dec": atoms[0] * 0,
    }
    save_file(tensors, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"d_in": atoms.shape[1], "num_latents": K, "k": ACTIVE}))
    (folder / "text.jsonl").write_text("".join(json.dumps(text) + "\n" for text in real.passages(40, 6000)))


@click.command()
@click.option("--positions", default="target", show_default=True)
@click.option("--report", type=click.Path(path_type=Path), help="Keep the report here.")
def main(positions: str, report: Path | None) -> None:
    machine.describe()
    with tempfile.TemporaryDirectory() as scratch, private_database() as engine:
        prepare(folder := Path(scratch))
        entry = {
            "name": "sae",
            "format": "sparsify",
            "path": folder,
            "model": "m",
            "site": "residual",
            "layer": LAYER,
        }
        keys = {
            "name": "sae",
            "methods": "sae",
            "objectives": OBJECTIVES,
            "dictionaries": entry,
            "tasks": {"builtin": "agreement"},
        }
        keys["data"] = {"tokens": 16, "sources": [folder / "text.jsonl"]}
        keys["models"] = {
            "name": "m",
            "path": folder / "run",
            "layers": [LAYER],
            "sites": "residual",
            "positions": positions,
        }
        run(engine, folder / "study.toml", spec.of_keys(keys), TARGET_GB)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

        db, times = cdtrack.Database(engine), {}
        click.echo(
            db.query(
                "SELECT task, max(live_concepts) AS live, max(concept_rows) AS stored FROM cell_results JOIN results USING (cell_id) GROUP BY 1"
            )
        )
        given = asdict(DEFAULTS) | {"occupancy": 0.5, "objective": "downstream"}
        for name, arguments in db.views()[["view", "arguments"]].itertuples(index=False):
            call = (
                f"{name}('sae', {', '.join(repr(given[one]) for one in arguments[1:])})"
                if arguments
                else name
            )
            # Every column of every row, without the time that Python takes to receive them.
            times[name] = machine.seconds(partial(db.query, f"SELECT count(v::text) FROM {call} AS v"))
        slowest = sorted(times, key=times.get, reverse=True)[:6]
        click.echo(
            f"{len(times)} views in {sum(times.values()):.0f} s. The slowest: "
            + ", ".join(f"{name} {times[name]:.1f} s" for name in slowest)
        )
        click.echo(
            f"The report: {machine.seconds(partial(page.write, engine, 'sae', report or folder / 'report.html')):.1f} s"
        )
    if peak > TARGET_GB:
        sys.exit(f"That is over the target of {TARGET_GB} GB.")


if __name__ == "__main__":
    main()
