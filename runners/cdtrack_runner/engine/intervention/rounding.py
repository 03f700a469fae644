"""Whether a model's predictions survive products in a lower precision."""

import logging

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels
from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention.network import Network, trial_sites
from cdtrack_runner.engine.site import Site

log = logging.getLogger(__name__)

_EXAMPLES = 8
# The largest KL that the lower precision may cause. In bfloat16, Pythia, GPT-2 and BERT reach up to half of it.
_LARGEST_KL = 2.5e-3


@torch.no_grad()
def usable_precision(network: Network, examples: Batch, precision: str) -> str:
    """Returns `precision` if running the model in it, from unchanged activations, keeps the prediction.

    Otherwise "float32".
    """
    if precision == "float32":
        return precision
    at_target = examples.at_target_alone()
    recording = network.record(at_target.take(slice(_EXAMPLES), network.device), 0)
    log_p = network.head.log_probabilities(recording.final).double()

    def kl(site: Site) -> Tensor:
        with kernels.precision(precision):
            logits = network.head.logits(recording.resume({site: recording.activations[site][:, None]}))
        return (log_p.exp() * (log_p - logits[:, 0].double().log_softmax(-1))).sum(-1).mean()

    noise = float(torch.stack([kl(site) for site in trial_sites(network.anatomy)]).max())
    if noise <= _LARGEST_KL:
        return precision
    log.warning(
        "In %s, an unchanged activation of this checkpoint gets a KL of %.2g. Fitting its masks in float32 instead.",
        precision,
        noise,
    )
    return "float32"
