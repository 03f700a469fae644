"""A downstream step at layer 2 of Pythia-70M as a worker takes it, beside a plain hook: python -m benchmarks.worker_step

The worker has the site's four default methods, with one mask each. Its time is all that it books to fitting them.
"""

import sys
from functools import partial

from benchmarks import machine

# isort: split
import click
import torch
import transformers

from benchmarks import baselines, study
from cdtrack_runner.engine.intervention import hook, network
from cdtrack_runner.engine.site import Site

REPO, SITE, K = "EleutherAI/pythia-70m", Site("mlp", 2), 16
MASKS, STEPS, BATCH, TOKENS = 4, 64, 32, 256
LEAST_SPEED_UP = 120


def of_worker() -> float:
    model = {"repo": REPO, "layers": [SITE.layer], "concepts": K}
    data = {"tokens": TOKENS, "train": 32, "calibration": BATCH, "test": 8}
    _, stages = study.on_real_text(model, data, objectives="downstream", mask={"steps": STEPS})
    return stages["fitting masks"] / (MASKS * STEPS)


def of_hook() -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype="float32").to(machine.DEVICE)
    anatomy, batch = network.freeze(model), machine.random_batch(BATCH, "causal", TOKENS)
    batch, atoms = (
        batch.take(slice(None), machine.DEVICE),
        torch.eye(K, model.config.hidden_size).to(machine.DEVICE),
    )
    with torch.no_grad():
        codes = hook.read(anatomy, batch)[0][SITE] @ atoms.T
        loss = baselines.kl_from(hook.logits(anatomy, batch).log_softmax(-1))
    step = partial(baselines.mask_step, baselines.plain_hook(anatomy, batch), SITE, codes, atoms, loss)
    return machine.seconds(step, 2)


def main() -> None:
    machine.describe()
    ours, theirs = of_worker(), of_hook()
    click.echo(
        f"A mask's step takes {ours:.3f} s, and a hook's {theirs:.1f} s: {theirs / ours:.0f} times as long."
    )
    if theirs < LEAST_SPEED_UP * ours:
        sys.exit(f"That misses {LEAST_SPEED_UP} times.")


if __name__ == "__main__":
    main()
