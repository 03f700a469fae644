"""What a researcher would write without cdtrack: the whole model, for every step of every mask."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.site import Site

# The target's logits (n, V), with an activation (n, d) put in at a site.
Intervene = Callable[[Site, Tensor], Tensor]
# From those logits to a number.
Loss = Callable[[Tensor], Tensor]


def plain_hook(anatomy: Anatomy, batch: Batch) -> Intervene:
    """Frozen weights, and logits at the target alone."""
    return lambda site, activation: hook.logits(anatomy, batch, {site: activation})


def through_nnsight(anatomy: Anatomy, batch: Batch) -> Intervene:
    import nnsight

    # It warns of each of BERT's submodules that is named `output`, and renames it.
    with warnings.catch_warnings(action="ignore"):
        wrapped = nnsight.NNsight(anatomy.model)
    envoys = {envoy._module: envoy for envoy in wrapped.modules()}

    def intervene(site: Site, activation: Tensor) -> Tensor:
        module, output = envoys[anatomy.module(site)], envoys[anatomy.model.get_output_embeddings()]
        with wrapped.trace(input_ids=batch.input_ids, attention_mask=batch.attention_mask):
            module.output = batch.with_target(module.output, activation)
            output.input = batch.at_target(output.input)[:, None]
            logits = output.output.save()
        return logits[:, 0]

    return intervene


def kl_from(log_p: Tensor) -> Loss:
    return lambda logits: (log_p.exp() * (log_p - logits.log_softmax(-1))).sum(-1).mean()


def change_in_score(log_p: Tensor, batch: Batch) -> Loss:
    rows = torch.arange(len(batch))

    def score(logits: Tensor) -> Tensor:
        return logits[rows, batch.gold] - logits[rows, batch.foil]

    return lambda logits: torch.nn.functional.huber_loss(score(logits), score(log_p))


def mask_step(intervene: Intervene, site: Site, codes: Tensor, atoms: Tensor, loss_of: Loss) -> Tensor:
    """One step of one mask, with p and the codes at hand. Gives the loss."""
    alpha = torch.zeros(len(atoms), device=atoms.device, requires_grad=True)
    optimizer, gates = torch.optim.Adam([alpha], lr=0.1), alpha.sigmoid()
    loss = loss_of(intervene(site, (gates * codes) @ atoms))
    (loss + 0.001 * gates.sum()).backward()
    optimizer.step()
    return loss.detach()
