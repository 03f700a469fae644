"""Gradients with respect to the clean activations, at every site from one backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.intervention.chunks import Chunk
from cdtrack_runner.engine.intervention.layouts import plain
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import edited
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject


@torch.enable_grad()
def at_sites(subject: Subject, chunk: Chunk, by_final: Tensor) -> list[Tensor]:
    """Backpropagates m gradients `by_final` (measured rows, m, d) from the last block's output to every site.

    Returns (changed rows, m, d) for each site, earliest first.
    """
    back = _by_token_replay if subject.network.is_one_token else _by_whole_pass
    return back(subject, chunk, by_final)


def _by_token_replay(subject: Subject, chunk: Chunk, by_final: Tensor) -> list[Tensor]:
    """Runs one variant for each gradient, all clean, so that one backward pass serves many gradients."""
    earliest, *later_sites = sorted(subject.sites)
    recording, parts = subject.recordings.of(chunk), []
    for portion in subject.chunker.portions(range(by_final.shape[1]), chunk):
        by_final_part = by_final[:, portion[0] : portion[-1] + 1]
        clean = (
            subject.clean.at_chunk(earliest, chunk)[:, None].expand_as(by_final_part).clone().requires_grad_()
        )
        with _outputs(subject.network.anatomy, later_sites) as later:
            final = recording.resume({earliest: clean})
        by_site = torch.autograd.grad(final, [clean, *(later[site] for site in later_sites)], by_final_part)
        parts.append([gradient.reshape_as(by_final_part) for gradient in by_site])
    return [torch.cat(of_site, 1) for of_site in zip(*parts, strict=True)]


def _by_whole_pass(subject: Subject, chunk: Chunk, by_final: Tensor) -> list[Tensor]:
    """One forward pass, and a backward pass for each gradient."""
    anatomy, sites, batch, finals = (
        subject.network.anatomy,
        sorted(subject.sites),
        plain(chunk.batch()),
        list[Tensor](),
    )
    with _outputs(anatomy, sites) as outputs, edited(anatomy.blocks[-1], finals.append):
        hook.run(anatomy.model.base_model, batch)
    final, inputs = batch.at_measured(finals[0]), [outputs[site] for site in sites]
    parts = [
        [*map(batch.summed_at_changed, torch.autograd.grad(final, inputs, gradient, retain_graph=True))]
        for gradient in by_final.unbind(1)
    ]
    return [torch.stack(of_site, 1) for of_site in zip(*parts, strict=True)]


@contextmanager
def _outputs(anatomy: Anatomy, sites: Sequence[Site]) -> Iterator[dict[Site, Tensor]]:
    """Collects the sites' outputs during a pass, each as a node of autograd's graph."""
    outputs: dict[Site, Tensor] = {}

    def keep(site: Site, output: Tensor) -> Tensor:
        outputs[site] = output if output.requires_grad else output.detach().requires_grad_()
        # Copied, since Falcon adds to a site's output in place.
        return outputs[site].clone()

    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(edited(anatomy.module(site), partial(keep, site)))
        yield outputs
