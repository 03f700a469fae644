"""A mask step at all positions: cdtrack beside a plain hook, each in a process of its own for its peak memory.

python -m benchmarks.positions [--layer N] [--task]
"""

import multiprocessing
import resource
import sys
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import click

from benchmarks import machine

# isort: split
import torch

from benchmarks import baselines
from cdtrack.domain.catalogue import WHOLE_SITES
from cdtrack_runner.engine import positions
from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.intervention import hook, network
from cdtrack_runner.engine.masks import fitting
from cdtrack_runner.engine.masks.objectives import downstream, task
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

MODEL, K, MEMORY = "pythia-70m", 64, 8 * 10**9
# Examples and their tokens: of plain text, and of a task's prompts.
SHAPES = {False: (16, 256), True: (32, 16)}
LEAST_SPEED_UP, MOST_MEMORY = 1.5, 0.5
# The quickest counts.
REPEATS = {False: 3, True: 12}


class Step(NamedTuple):
    seconds: float
    peak: int  # bytes
    loss: float
    recording: float = 0  # seconds


def _setting(is_task: bool) -> tuple:
    (model, kind), (count, tokens) = machine.random_model(MODEL), SHAPES[is_task]
    batch = machine.random_batch(count, kind, tokens)
    if is_task:
        batch = replace(batch, foil=batch.gold + 1)
    examples = positions.at_all({"calibration": batch}, kind, (), 0)["calibration"]
    atoms = torch.linalg.qr(torch.randn(model.config.hidden_size, K)).Q.T.to(machine.DEVICE)
    return model, kind, examples, atoms


def _peak() -> int:
    if machine.DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def ours(site: Site, is_task: bool) -> Step:
    (model, kind, examples, atoms), ticks = _setting(is_task), []
    splits = dict.fromkeys(("train", "calibration"), examples)
    subject = Subject(model, kind, splits, [site], MEMORY, lambda *_: ticks.append(machine.now()))
    recording = machine.seconds(lambda: subject.clean.read("calibration"))
    codes = subject.clean.at(site, "calibration") @ atoms.cpu().T
    decoder = Decoder(site, {"calibration": codes}, atoms, atoms[0] * 0)
    problem = fitting.MaskProblem(decoder, (task if is_task else downstream).loss(subject, decoder), 0.001)
    ticks.clear()
    (mask,) = fitting.fit(subject, [problem], MaskSettings(REPEATS[is_task], len(examples), 0.1))
    seconds = min(b - a for a, b in pairwise([*ticks, machine.now()]))
    return Step(seconds, _peak(), float(mask.loss_curve[0]), recording)


def plain(site: Site, is_task: bool) -> Step:
    """It is given p and the codes for nothing."""
    model, _, examples, atoms = _setting(is_task)
    anatomy, batch, losses = network.freeze(model, site.kind), examples.take(slice(None), machine.DEVICE), []
    with torch.no_grad():
        codes = hook.read(anatomy, batch)[0][site] @ atoms.T
        log_p = hook.logits(anatomy, batch).log_softmax(-1)
    intervene = baselines.plain_hook(anatomy, batch)
    loss = baselines.change_in_score(log_p, batch) if is_task else baselines.kl_from(log_p)
    seconds = machine.seconds(
        lambda: losses.append(baselines.mask_step(intervene, site, codes, atoms, loss)), REPEATS[is_task]
    )
    return Step(seconds, _peak(), float(losses[0]))


@click.command()
@click.option("--layer", default=2, show_default=True)
@click.option(
    "--task", "is_task", is_flag=True, help="The objective task on prompts, and not downstream on text."
)
def main(layer: int, is_task: bool) -> None:
    machine.describe()
    click.echo(f"{MODEL}, layer {layer}: one mask's step on {' x '.join(map(str, SHAPES[is_task]))} tokens")
    missed = False
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for site in WHOLE_SITES:
            own, theirs = (pool.apply(side, (Site(site, layer), is_task)) for side in (ours, plain))
            torch.testing.assert_close(own.loss, theirs.loss, rtol=0.02, atol=2e-6)
            click.echo(
                f"{site:10} {own.seconds:.2f} s against {theirs.seconds:.2f} s: {theirs.seconds / own.seconds:.2f} times as fast, or "
                f"{theirs.seconds / (own.seconds + own.recording):.2f} if it records anew; {own.peak / 1e9:.2f} GB against {theirs.peak / 1e9:.2f} GB"
            )
            missed |= theirs.seconds < LEAST_SPEED_UP * own.seconds
            # On a task's few tokens, both peaks are those of the weights and the runtime.
            missed |= not is_task and own.peak > MOST_MEMORY * theirs.peak
    sys.exit(
        f"That misses {LEAST_SPEED_UP} times the speed in {MOST_MEMORY:.0%} of the memory." if missed else 0
    )


if __name__ == "__main__":
    main()
