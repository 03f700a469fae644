"""What holding real models' weights in bfloat16 does to their predictions, their noise floor and a mask's KL.

python -m benchmarks.rounding
"""

import click

from benchmarks import machine, real

# isort: split
import torch
import transformers

from cdtrack_runner.engine import run
from cdtrack_runner.engine.cells import CellRequest, MaskSettings
from cdtrack_runner.engine.decompose import decompose
from cdtrack_runner.engine.evaluation.effects import Replacement, survey
from cdtrack_runner.engine.intervention import network
from cdtrack_runner.engine.intervention.activations import Activations
from cdtrack_runner.engine.model.placement import Placement, bytes_on_first_device

LAYER = 2


def figures(subject: Activations) -> str:
    true = subject.activation("test", LAYER)
    floor = survey(subject, "test", {"same": Replacement(LAYER, true.__getitem__)}).effects["same"].kl.mean()
    atoms, _ = decompose(subject, LAYER, "svd", 32, 0)
    [[found]] = run.run(
        subject, [CellRequest(LAYER, "downstream", 0.001, atoms, atoms)], MaskSettings(16, 16, 0.1), 0
    )
    weights = bytes_on_first_device(subject.network.anatomy.model) / 1e6
    return f"weights {weights:.0f} MB, an unchanged activation's KL {floor:.1e}, a mask's kl {found.measures['kl']:.4f}"


@click.command()
def main() -> None:
    machine.describe()
    for repo in ("EleutherAI/pythia-70m", "distilbert/distilgpt2"):
        plain = real.subject(repo, 16, [LAYER], train=128, calibration=32, test=64)
        click.echo(f"\n{repo}\nfloat32:  {figures(plain)}")
        model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
        kl = network.place_rounded(model, Placement(machine.DEVICE, "bfloat16"), plain.examples["test"])
        click.echo(
            f"bfloat16: {figures(Activations(model, 'causal', plain.examples, [LAYER], 8 * 10**9))}; kl_rounding {kl:.1e}"
        )


if __name__ == "__main__":
    main()
