"""Gradients by the untouched activations, at every layer from one backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.intervention.activations import Activations, Chunk
from cdtrack_runner.engine.model.hooks import edited


@torch.enable_grad()
def at_sites(activations: Activations, chunk: Chunk, by_final: Tensor) -> list[Tensor]:
    """From m gradients by the last block's output (measured, m, d) to those at each layer (changed, m, d), lowest first."""
    anatomy, layers = activations.network.anatomy, sorted(activations.layers)
    sites = [anatomy.sites[layer] for layer in layers]
    if activations.network.is_one_token:
        # Each gradient is a further query token.
        parts, recording = [], activations.recording(chunk)
        for portion in activations.portions(range(by_final.shape[1]), chunk):
            some = by_final[:, portion[0] : portion[-1] + 1]
            first = (
                activations.activation_of(chunk, layers[0])[:, None].expand_as(some).clone().requires_grad_()
            )
            with _outputs(sites[1:]) as later:
                final = recording.resume(layers[0], first)
            parts.append([one.reshape_as(some) for one in torch.autograd.grad(final, [first, *later], some)])
        return [torch.cat(of_layer, 1) for of_layer in zip(*parts, strict=True)]

    batch, finals = activations.examples[chunk.split].take(chunk.rows, activations.device), list[Tensor]()
    with _outputs(sites) as outputs, edited(anatomy.blocks[-1], finals.append):
        hook.run(anatomy.model.base_model, batch)
    final = batch.at_measured(finals[0])
    parts = [
        [*map(batch.at_changed, torch.autograd.grad(final, outputs, one, retain_graph=True))]
        for one in by_final.unbind(1)
    ]
    return [torch.stack(of_layer, 1) for of_layer in zip(*parts, strict=True)]


@contextmanager
def _outputs(modules: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    seen: list[Tensor] = []

    def keep(output: Tensor) -> Tensor:
        seen.append(output if output.requires_grad else output.detach().requires_grad_())
        # Copied, since Falcon adds to it in place.
        return seen[-1].clone()

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(edited(module, keep))
        yield seen
