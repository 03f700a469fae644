"""Interventions by plain forward hooks: slow and obviously right.

Replay is checked against this, and falls back to it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine.examples import Batch
from cdtrack_runner.engine.intervention.layouts import Tokens, plain
from cdtrack_runner.engine.model.families import Anatomy
from cdtrack_runner.engine.model.hooks import edited
from cdtrack_runner.engine.site import Site


def run(model: Any, tokens: Tokens) -> Any:
    tokens = plain(tokens)
    positions = (
        {}
        if isinstance(tokens, Batch) or tokens.position_ids is None
        else {"position_ids": tokens.position_ids}
    )
    return model(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, **positions)


@contextmanager
def patched(anatomy: Anatomy, tokens: Tokens, changes: Mapping[Site, Tensor]) -> Iterator[None]:
    """Puts each site's values (changed rows, d) in place of its output at the changed positions."""
    tokens = plain(tokens)
    with ExitStack() as stack:
        for site, values in changes.items():
            stack.enter_context(edited(anatomy.module(site), partial(tokens.with_changed, rows=values)))
        yield


def each_variant(changes: Mapping[Site, Tensor]) -> Iterator[dict[Site, Tensor]]:
    """Splits changes with values (rows, m, d) for each site into m changes with values (rows, d)."""
    for values in zip(*(variants.unbind(1) for variants in changes.values()), strict=True):
        yield dict(zip(changes, values, strict=True))


def logits(anatomy: Anatomy, batch: Batch, changes: Mapping[Site, Tensor] = {}) -> Tensor:
    """(measured rows, V), from the model's own forward pass and head."""
    tokens = plain(batch)
    # Only the measured positions reach the output layer: logits for all positions would take gigabytes.
    only_measured = anatomy.model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: tokens.at_measured(inputs[0])[:, None]
    )
    with patched(anatomy, tokens, changes), only_measured:
        return run(anatomy.model, tokens).logits[:, 0]


def final(anatomy: Anatomy, tokens: Tokens, changes: Mapping[Site, Tensor] = {}) -> Tensor:
    """(measured rows, d): the last block's output."""
    tokens, finals = plain(tokens), list[Tensor]()
    with patched(anatomy, tokens, changes), edited(anatomy.blocks[-1], finals.append):
        run(anatomy.model.base_model, tokens)
    return tokens.at_measured(finals[0])


def read(anatomy: Anatomy, tokens: Tokens) -> tuple[dict[Site, Tensor], Tensor]:
    """Each site's activations at the changed positions, and the last block's output at every token of the plain layout."""
    tokens = plain(tokens)
    activations: dict[Site, Tensor] = {}
    finals: list[Tensor] = []

    def keep(site: Site, output: Tensor) -> None:
        activations[site] = tokens.at_changed(output)

    with ExitStack() as stack:
        for site in anatomy.sites:
            stack.enter_context(edited(anatomy.module(site), partial(keep, site)))
        stack.enter_context(edited(anatomy.blocks[-1], finals.append))
        run(anatomy.model.base_model, tokens)
    return activations, finals[0]


class HookRecording:
    """A `network.Recording` that keeps only the clean activations, and runs the whole model again for each variant."""

    def __init__(self, anatomy: Anatomy, batch: Batch, _first_layer: int | None = None) -> None:
        self._anatomy, self._batch = anatomy, batch
        self.activations, leaving = read(anatomy, batch)
        self.final = plain(batch).at_measured(leaving)
        self.nbytes = sum(part.nbytes for part in (*self.activations.values(), self.final))

    def resume(self, changes: Mapping[Site, Tensor]) -> Tensor:
        if self._batch.changed is not None:
            return torch.stack(
                [final(self._anatomy, self._batch, variant) for variant in each_variant(changes)], 1
            )
        # With one row for each example, the variants can be further examples of one batch.
        like = next(iter(changes.values()))
        flattened = {site: variants.flatten(0, 1) for site, variants in changes.items()}
        return final(self._anatomy, self._batch.repeated(like.shape[1]), flattened).view_as(like)
