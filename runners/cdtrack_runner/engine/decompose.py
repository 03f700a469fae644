"""A site's dictionary, by whichever way its method comes to one."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cdtrack_runner.engine import positions, tables
from cdtrack_runner.engine.dictionaries import dictionary, registry, topk
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary, Quality
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import SPLITS
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.intervention.activations import Activations
from cdtrack_runner.engine.model.hooks import edited

# What is only applied: a saved autoencoder, or a dictionary that was fitted on other examples.
Given = Autoencoder | tuple[AnyDictionary, Quality]


def decompose(
    activations: Activations, layer: int, method: str, k: int, seed: int, given: Given | None = None
) -> tuple[AnyDictionary, Quality]:
    by_split = {split: activations.activation(split, layer) for split in SPLITS}
    name, device = registry.name_of(method), activations.device
    progress = partial(activations.progress, f"fitting {name} at layer {layer}")
    progress(0, 1)
    if isinstance(given, Autoencoder):
        return dictionary.of_autoencoder(given.to(device, by_split["train"].dtype), by_split)
    if given:
        return dictionary.applied(method, given[0].to(device, activations.all_positions), by_split, given[1])
    if name != "topk":
        return dictionary.fit(method, by_split, k, seed, activations.all_positions)
    settings = topk.Settings(**json.loads(method.partition(":")[2]))
    with tables.FileTable() as file:
        for part in _train_tokens(activations, layer, settings.tokens):
            file.append(require_finite(part, f"the activations of layer {layer}"))
        trained = topk.train(
            file.tensor(), k, settings, torch.Generator().manual_seed(seed), device, progress
        )
    made, quality = dictionary.of_autoencoder(trained.autoencoder, by_split)
    return made, replace(quality, iterations=trained.steps, dead_share=trained.dead_share)


class _Reached(Exception):
    """Ends a pass at the site."""


@torch.no_grad()
def _train_tokens(activations: Activations, layer: int, enough: int) -> Iterator[Tensor]:
    """The site's activations at the tokens of the first train examples, whichever positions the cells change."""
    train, anatomy = activations.examples["train"], activations.network.anatomy
    train = replace(train, changed=positions.inner(train, activations.network.kind), measured=None)
    seen: list[Tensor] = []

    def keep(output: Tensor) -> None:
        seen.append(output)
        raise _Reached

    for chunk in activations.chunks("train"):
        activations.progress(f"reading every token at layer {layer}", chunk.start, len(train))
        batch = train.take(chunk.rows, activations.device)
        with suppress(_Reached), edited(anatomy.sites[layer], keep):
            hook.run(anatomy.model.base_model, batch)
        part = batch.at_changed(seen.pop())
        yield part[:enough]
        if (enough := enough - len(part)) <= 0:
            return
