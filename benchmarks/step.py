"""A downstream mask step: cdtrack beside a plain hook and nnsight. It needs no database and no download.

python -m benchmarks.step [MODEL ...] [--site NAME ...]
"""

import importlib.util
import statistics
from itertools import pairwise, product

import click

from benchmarks import machine

# isort: split
import torch

from benchmarks import baselines
from cdtrack.domain.catalogue import WHOLE_SITES
from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.cells import MaskSettings
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.intervention import hook, network
from cdtrack_runner.engine.masks import fitting
from cdtrack_runner.engine.masks.objectives import downstream
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

MASKS, BATCH, TOKENS, LAYERS = 4, 32, 256, 6
# Of a study at the default sizes: 128 steps over 16 batches.
USES_OF_A_RECORDING = 8


def operations(model, kind: str, layer: int) -> float:
    """In the matrix products that one mask's step cannot do without, forward and back."""
    anatomy = network.freeze(model)
    block = sum(weight.numel() for weight in anatomy.blocks[0].parameters() if weight.ndim == 2)
    later, width = len(anatomy.blocks) - 1 - layer, model.config.hidden_size
    attention = 3 * TOKENS * width
    per_example = later * (block + attention)
    if kind == "masked" and later:
        per_example = TOKENS * ((later - 1) * (block + attention) + 2 * width**2) + block
    return 4 * BATCH * (per_example + model.get_output_embeddings().weight.numel())


def compare(name: str, site_kind: str, precision: str) -> None:
    (plain, kind), (model, _) = machine.random_model(name), machine.random_model(name)
    anatomy, examples = network.freeze(plain, site_kind), machine.random_batch(BATCH, kind, TOKENS)
    batch, width = examples.take(slice(None), machine.DEVICE), plain.config.hidden_size
    layers = [int(i * (len(anatomy.blocks) - 1) / (LAYERS - 1) + 0.5) for i in range(LAYERS)]
    peers = {"hook": baselines.plain_hook(anatomy, batch)}
    if importlib.util.find_spec("nnsight") and site_kind == "mlp":
        peers["nnsight"] = baselines.through_nnsight(
            network.freeze(machine.random_model(name)[0], site_kind), batch
        )
    with torch.no_grad():
        log_p = hook.logits(anatomy, batch).log_softmax(-1)

    ticks: list[float] = []
    memory = 12 * 10**9 if machine.DEVICE.type == "cpu" else torch.cuda.mem_get_info()[0]
    splits = dict.fromkeys(("train", "calibration"), examples)
    sites = [Site(site_kind, layer) for layer in layers]
    subject = Subject(model, kind, splits, sites, memory, lambda *_: ticks.append(machine.now()))
    recording = machine.seconds(lambda: subject.clean.read("calibration"))

    click.echo(
        f"\n{name}, {site_kind}, {precision}: seconds per mask and step, {BATCH} x {TOKENS} tokens, {MASKS} masks at a site"
    )
    click.echo("layer" + "".join(f"{column:>10}" for column in ("cdtrack", *peers)))
    totals = dict.fromkeys(("cdtrack", *peers), 0.0)
    for site in sites:
        atoms = torch.linalg.qr(torch.randn(MASKS, width, width // 8, device=machine.DEVICE)).Q.mT
        codes = subject.clean.at(site, "calibration") @ atoms.mT
        decoders = [Decoder(site, {"calibration": c}, a, a[0] * 0) for c, a in zip(codes, atoms, strict=True)]
        problems = [
            fitting.MaskProblem(decoder, downstream.loss(subject, decoder), 0.001) for decoder in decoders
        ]
        ticks.clear()
        with kernels.precision(precision):
            slow = kind == "masked" and machine.DEVICE.type == "cpu"
            fitted = fitting.fit(subject, problems, MaskSettings(2 if slow else 16, BATCH, 0.1))
        row = {"cdtrack": statistics.median(b - a for a, b in pairwise([*ticks, machine.now()])) / MASKS}
        for peer, intervene in peers.items():

            def step(intervene=intervene, site=site, codes=codes[0], atoms=atoms[0], ours=fitted[0]) -> None:
                loss = baselines.mask_step(intervene, site, codes, atoms, baselines.kl_from(log_p))
                if precision == "float32":
                    torch.testing.assert_close(loss, ours.loss_curve[0], rtol=0.02, atol=2e-6)

            row[peer] = machine.seconds(step, 2 if machine.DEVICE.type == "cpu" else 5)
        totals = {column: total + row[column] for column, total in totals.items()}
        click.echo(f"{site.layer:5}" + "".join(f"{value:10.4f}" for value in row.values()))

    ours = totals.pop("cdtrack")
    with_recording = ours + recording / MASKS / USES_OF_A_RECORDING
    for peer, total in totals.items():
        click.echo(
            f"{total / ours:.2f} times {peer}; {total / with_recording:.2f} with the step's share of recording"
        )
    if "nnsight" not in peers and site_kind == "mlp":
        click.echo("nnsight is not installed")
    rate = sum(operations(model, kind, layer) for layer in layers) / ours
    click.echo(f"{rate / machine.matmul_rate():.0%} of this machine's float32 matmul rate")


@click.command()
@click.argument("models", nargs=-1, type=click.Choice(list(machine.SHAPES)))
@click.option("--precision", type=click.Choice(["float32", "tf32", "bfloat16"]), default="float32")
@click.option("--site", "sites", type=click.Choice(WHOLE_SITES), multiple=True, default=WHOLE_SITES)
def main(models: tuple[str, ...], precision: str, sites: tuple[str, ...]) -> None:
    machine.describe()
    for name, site in product(models or ("pythia-70m", "bert-base"), sites):
        compare(name, site, precision)


if __name__ == "__main__":
    main()
