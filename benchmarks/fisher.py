"""The objective `fisher` beside `downstream`: how much sooner its masks are fitted, and how good they are.

python -m benchmarks.fisher [speed | quality | study]
"""

from functools import partial
from itertools import product

import click

from benchmarks import machine, real

# isort: split
import torch

from benchmarks import baselines, study
from cdtrack_runner.engine import run
from cdtrack_runner.engine.cells import CellRequest, MaskSettings
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.decompose import decompose
from cdtrack_runner.engine.intervention import hook, network
from cdtrack_runner.engine.masks import fitting
from cdtrack_runner.engine.masks.objectives import downstream, fisher
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

PARTS = ("speed", "quality", "study")
PENALTIES, METHODS, BATCH = (1e-4, 3e-4, 1e-3, 3e-3), 4, 32
# As at the default sizes, where 128 steps go over 16 batches, and masks are checked on 4 of those.
STEPS_PER_BATCH, CHECKED_SHARE = 8, 4 / 16
# Repository, kind, layers, tokens, calibration examples, and the masks' settings.
SITES = (
    ("EleutherAI/pythia-70m", "causal", [0, 2, 4], 16, 256, MaskSettings(128, 32, 0.1)),
    ("google-bert/bert-base-uncased", "masked", [7, 10], 12, 128, MaskSettings(64, 16, 0.1)),
)


def speed(tokens: int) -> None:
    """What a mask costs where the approximation holds. One that is refined costs further checks, or `downstream`'s fit."""
    (plain, kind), (model, _) = machine.random_model("bert-base"), machine.random_model("bert-base")
    examples, width = machine.random_batch(BATCH, kind, tokens), model.config.hidden_size
    sites = [Site("mlp", layer) for layer in (0, 2, 4, 7, 9, 11)]
    subject = Subject(model, kind, dict.fromkeys(("train", "calibration"), examples), sites, 12 * 10**9)
    atoms = torch.linalg.qr(torch.randn(METHODS, width, width // 8, device=machine.DEVICE)).Q.mT
    codes = {site: subject.clean.at(site, "calibration") @ atoms.mT for site in sites}
    decoders = [
        Decoder(site, {"calibration": c}, a, a[0] * 0)
        for site in sites
        for c, a in zip(codes[site], atoms, strict=True)
    ]

    def fit() -> None:
        problems = [
            fitting.MaskProblem(decoder, fisher.loss(subject, decoder), penalty)
            for decoder, penalty in product(decoders, PENALTIES)
        ]
        fitting.fit(subject, problems, MaskSettings(STEPS_PER_BATCH, BATCH, 0.1))

    first, steps = machine.seconds(fit), machine.seconds(fit)
    # Checking a mask takes one pass through the model and back, and the steps once more. One mask at each site is timed.
    exact = [
        fitting.MaskProblem(decoder, downstream.loss(subject, decoder), 0) for decoder in decoders[::METHODS]
    ]
    one_each = machine.seconds(
        partial(fitting.evaluate, subject, exact, atoms.new_ones(len(exact), width // 8), BATCH)
    )
    check = one_each * METHODS * len(PENALTIES) * CHECKED_SHARE + steps

    anatomy, batch = network.freeze(plain), examples.take(slice(None), machine.DEVICE)
    with torch.no_grad():
        log_p = hook.logits(anatomy, batch).log_softmax(-1)
    step = partial(baselines.mask_step, baselines.plain_hook(anatomy, batch))
    hooks = sum(
        machine.seconds(partial(step, site, codes[site][0], atoms[0], baselines.kl_from(log_p)), 2)
        for site in sites
    )
    ours, theirs = first + check, hooks * METHODS * len(PENALTIES) * STEPS_PER_BATCH
    click.echo(
        f"\nBERT-base, {len(decoders) * len(PENALTIES)} masks, {STEPS_PER_BATCH} steps on {BATCH} x {tokens} tokens: "
        f"fisher takes {ours:.1f} s, of which the steps take {steps:.2f} s and the check {check:.1f} s.\n"
        f"Hooks that fit downstream, scaled up from a step at each layer: {theirs:,.0f} s, {theirs / ours:.0f} times as long."
    )


def quality(repo: str, kind: str, layers: list[int], tokens: int, count: int, settings: MaskSettings) -> None:
    subject = real.subject(repo, tokens, layers, kind=kind, train=512, calibration=count, test=128)
    sites = sorted(subject.sites)
    atoms = {site: decompose(subject, site, "svd", 64, 0)[0] for site in sites}
    cells = [
        CellRequest(site, objective, penalty, atoms[site], atoms[site])
        for site, objective, penalty in product(sites, ("fisher", "downstream"), PENALTIES)
    ]
    measures = {
        (outcome.cell.site, outcome.cell.objective, outcome.cell.penalty): outcome.measures
        for wave in run.run(subject, cells, settings, 0)
        for outcome in wave
    }
    click.echo(f"\n{repo}, svd, K = 64, {count} calibration and 128 test examples of {tokens} tokens")
    click.echo(
        "layer kl_mean penalty refining  occupancy, downstream's  kl_recovered, downstream's  estimate / kl"
    )
    for site, penalty in product(sites, PENALTIES):
        own, exact = measures[site, "fisher", penalty], measures[site, "downstream", penalty]
        click.echo(
            f"{site.layer:5} {own['kl_mean']:7.3f} {penalty:7g} {own['refining_steps']:8} "
            f"{own['soft_occupancy']:10.1%} {exact['soft_occupancy']:13.1%} "
            f"{own['kl_recovered']:13.1%} {exact['kl_recovered']:13.1%} {own['kl_quadratic'] / own['kl']:14.2f}"
        )


def whole_study(fraction: int) -> None:
    """DistilBERT's six layers and the four default methods, with the default examples and steps divided by `fraction`."""
    model = {"repo": "distilbert/distilbert-base-uncased"}
    data = {"tokens": 16, "train": 2048 // fraction, "calibration": 512 // fraction, "test": 512 // fraction}
    quick, exact = (
        study.on_real_text(model, data, objectives=objective, mask={"steps": 128 // fraction})[0]
        for objective in ("fisher", "downstream")
    )
    click.echo(f"With fisher, the study is {exact / quick:.2f} times as fast as with downstream.")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--tokens", type=click.IntRange(4, 512), default=32, help="For the speed. Both sides grow with them."
)
@click.option(
    "--fraction", type=click.IntRange(1, 8), default=8, help="For the study: divides its examples and steps."
)
def main(parts: tuple[str, ...], tokens: int, fraction: int) -> None:
    machine.describe()
    parts = parts or PARTS
    if "speed" in parts:
        speed(tokens)
    for site in SITES if "quality" in parts else ():
        quality(*site)
    if "study" in parts:
        whole_study(fraction)


if __name__ == "__main__":
    main()
