"""A whole study, from enqueue to the last commit, in a private database: its time, where that goes, and its memory.

python -m benchmarks.study [STUDY.toml] [--penalties 8] [--fisher] [--hook] [--memory GB] [--steps N]
"""

import json
import os
import re
import resource
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

from benchmarks import machine

# isort: split
import sqlalchemy as sa
import tomlkit
import torch
import transformers

from benchmarks import baselines, real
from cdtrack.db import connection, local, query
from cdtrack.study import enqueue, spec
from cdtrack_runner import demo
from cdtrack_runner.engine.intervention import hook, network
from cdtrack_runner.engine.masks.objectives import fixed_head, transfer
from cdtrack_runner.engine.site import Site
from cdtrack_runner.worker import loop, timings

OVERHEADS = ("database", "MLflow", "loading")
# Of the alignment, and the variants of a cell's activation that are measured on test.
ALIGNMENT_STEPS, VARIANTS = 128, 6


@contextmanager
def private_database() -> Iterator[sa.Engine]:
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, CDTRACK_HOME=home):
        for name in ("CDTRACK_DATABASE_URL", "MLFLOW_TRACKING_URI"):
            os.environ.pop(name, None)
        try:
            yield connection.connect()
        finally:
            local.stop()


def run(engine: sa.Engine, path: Path, study: spec.Study, memory: float | None) -> tuple[float, Counter[str]]:
    start = machine.now()
    with patch.object(spec, "read", return_value=(path, study)):
        summary = enqueue.enqueue(engine, path)
    worked = loop.work(
        engine, loop.Options(study=study.name, drain=True, memory=memory and int(memory * 1e9))
    )
    total = machine.now() - start
    if worked.done != summary.cells:
        raise click.ClickException(f"Only {worked.done} of {summary.cells} cells finished.")

    stages: Counter[str] = Counter()
    for name, spent in worked.stages.items():
        stages[re.sub(r" at layer \d+|layer \d+'s ", "", name)] += spent
    overhead = sum(worked.seconds[kind] for kind in OVERHEADS) / sum(worked.seconds.values())
    click.echo(
        f"\n{study.name}: {summary.cells} cells in {total:.0f} s; the worker's {timings.summary(worked.seconds)}"
    )
    click.echo(f"Database, MLflow and loading: {overhead:.1%}")
    click.echo(
        "Computing: "
        + ", ".join(f"{name} {spent:.0f} s" for name, spent in stages.most_common() if spent >= 0.5)
    )
    click.echo(
        f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"
    )
    return total, stages


def on_real_text(model: dict[str, Any], data: dict[str, int], **keys: Any) -> tuple[float, Counter[str]]:
    """Runs a study of one model with these keys, on the text of `benchmarks.real`."""
    with tempfile.TemporaryDirectory() as scratch, private_database() as engine:
        texts = real.passages(data["tokens"], 2 * (data["train"] + data["calibration"] + data["test"]))
        corpus = Path(scratch, "corpus.jsonl")
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
        tables = {"name": "timed", "models": model | {"name": "m"}, "data": data | {"sources": corpus.name}}
        path = Path(scratch, "study.toml")
        path.write_text(tomlkit.dumps(tables | keys), encoding="utf-8")
        return run(engine, path, spec.load(path), None)


def hook_estimate(engine: sa.Engine, study: spec.Study) -> float:
    """One step at each layer and one forward pass, timed and scaled up to the study.

    Activations, dictionaries, translators, the cheap objectives' masks and the sites' controls are free in this estimate.
    """
    total, batches = 0.0, study.data.test / study.mask.batch_size
    for model in study.models:
        counts = query.run(
            engine,
            """SELECT layer, model_kind, max(k), count(*), count(*) FILTER (WHERE objective = 'downstream'),
                      count(*) FILTER (WHERE objective = 'transfer')
               FROM cell_results WHERE (study, model) = (%s, %s) GROUP BY layer, model_kind""",
            [study.name, model.name],
        ).rows
        kind = counts[0][1]
        auto = transformers.AutoModelForCausalLM if kind == "causal" else transformers.AutoModelForMaskedLM
        anatomy = network.freeze(
            auto.from_pretrained(model.repo or model.path, dtype="float32").to(machine.DEVICE)
        )
        batch = machine.random_batch(study.mask.batch_size, kind, study.data.tokens).take(
            slice(None), machine.DEVICE
        )
        with torch.no_grad():
            log_p = hook.logits(anatomy, batch).log_softmax(-1)
            forward = machine.seconds(partial(hook.logits, anatomy, batch), 2)
        for layer, _, k, cells, downstream, transfers in counts:
            atoms = torch.eye(k, anatomy.model.config.hidden_size, device=machine.DEVICE)
            plain, codes = baselines.plain_hook(anatomy, batch), log_p[:, :k] * 0.01
            step = machine.seconds(
                partial(
                    baselines.mask_step, plain, Site("mlp", layer), codes, atoms, baselines.kl_from(log_p)
                ),
                2,
            )
            steps = (downstream + transfers) * study.mask.steps + transfers * ALIGNMENT_STEPS
            total += steps * step + cells * VARIANTS * batches * forward
    return total


@click.command()
@click.argument("path", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--penalties", type=click.IntRange(2), help="Run it again, afresh, with this many penalties.")
@click.option("--hook", "with_hook", is_flag=True, help="Compare with a cell-by-cell hook implementation.")
@click.option("--fisher", is_flag=True, help="With fisher in place of downstream.")
@click.option("--memory", type=float, metavar="GB")
@click.option(
    "--steps",
    type=click.IntRange(1),
    help="Cut every fit short, to measure memory, or a study that is scaled down.",
)
def main(
    path: Path | None,
    penalties: int | None,
    with_hook: bool,
    fisher: bool,
    memory: float | None,
    steps: int | None,
) -> None:
    """Without a study file, the demo's."""
    machine.describe()
    path = path or demo.prepare(demo.FULL)
    study = spec.load(path)
    if fisher:
        study = study.model_copy(
            update={"objectives": [one.replace("downstream", "fisher") for one in study.objectives]}
        )
    if steps:
        fixed_head._STEPS = transfer._STEPS = steps
        study = study.model_copy(update={"mask": study.mask.model_copy(update={"steps": steps})})
    with private_database() as engine:
        total, stages = run(engine, path, study, memory)
        medians = query.run(
            engine,
            """SELECT layer, method, objective, avg(soft_occupancy), avg(kl), avg(nmse), avg(kl_mean)
               FROM cell_results WHERE layer_rank = 2 GROUP BY 1, 2, 3 ORDER BY 1, 2, 3""",
        )
        click.echo("Means at the third layer: occupancy, kl, nmse, kl_mean")
        for layer, method, objective, *values in medians.rows:
            click.echo(f"  {layer} {method:10} {objective:15}" + "".join(f"{value:8.3f}" for value in values))
        if with_hook:
            baseline = hook_estimate(engine, study)
            click.echo(
                f"A cell-by-cell hook, scaled up from timed steps: {baseline:,.0f} s, {baseline / total:.0f} times ours"
            )
    growing = sum(spent for name, spent in stages.items() if name.startswith(("fitting masks", "measuring")))
    click.echo(
        f"Fitting and measuring masks, which grow with the penalties: {growing / total:.0%} of the time"
    )
    if penalties:
        several = study.model_copy(update={"penalties": torch.logspace(-4, -1.5, penalties).tolist()})
        with private_database() as engine:
            click.echo(
                f"{penalties} penalties cost {run(engine, path, several, memory)[0] / total:.2f} times as much"
            )


if __name__ == "__main__":
    main()
