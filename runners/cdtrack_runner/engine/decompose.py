"""Getting a site's dictionary: by fitting one, by training an autoencoder, or by applying one that is given."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cdtrack_runner.engine import ablations, positions, tables
from cdtrack_runner.engine.dictionaries import dictionary, registry, topk
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary, Quality
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import SPLITS
from cdtrack_runner.engine.intervention import hook
from cdtrack_runner.engine.intervention.layouts import plain
from cdtrack_runner.engine.model.hooks import StopPass, edited
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.subject import Subject

# A dictionary that already exists, and only has to encode: a saved autoencoder, or a dictionary that was fitted on
# other examples.
Given = Autoencoder | tuple[AnyDictionary, Quality]


def decompose(
    subject: Subject, site: Site, method: str, k: int, seed: int, given: Given | None = None
) -> tuple[AnyDictionary, Quality]:
    """The site's dictionary, with the codes of every split and, for a task, of its ablation.

    `method` is the method's id: its name or, for `topk`, its name and settings as in `topk:{...}`.
    """
    activations = {split: subject.clean.at(site, split) for split in SPLITS} | ablations.to_encode(
        subject, site
    )
    name, device = registry.name_of(method), subject.device
    progress = partial(subject.progress, f"fitting {name} at layer {site.layer}")
    progress(0, 1)
    if isinstance(given, Autoencoder):
        return dictionary.of_autoencoder(given.to(device, activations["train"].dtype), activations)
    if given:
        fitted, quality = given
        return dictionary.applied(method, fitted.to(device, subject.all_positions), activations, quality)
    if name != "topk":
        return dictionary.fit(method, activations, k, seed, subject.all_positions)

    settings = topk.Settings(**json.loads(method.partition(":")[2]))
    with tables.FileTable() as file:
        for part in train_tokens(subject, site, settings.tokens):
            file.append(require_finite(part, f"the activations of layer {site.layer}"))
        trained = topk.train(
            file.tensor(), k, settings, torch.Generator().manual_seed(seed), device, progress
        )
    sparse, quality = dictionary.of_autoencoder(trained.autoencoder, activations)
    return sparse, replace(quality, iterations=trained.steps, dead_share=trained.dead_share)


@torch.no_grad()
def train_tokens(subject: Subject, site: Site, enough: int) -> Iterator[Tensor]:
    """Yields the site's activations, chunk by chunk, at up to `enough` tokens from the start of train.

    It reads the tokens of `positions.inner`, even if the cells change only the target.
    """
    split, anatomy = subject.splits["train"], subject.network.anatomy
    train = replace(
        split.examples, changed=positions.inner(split.examples, subject.network.kind), measured=None
    )
    outputs: list[Tensor] = []

    def keep_and_stop(output: Tensor) -> None:
        outputs.append(output)
        raise StopPass

    for chunk in subject.chunker.chunks(split):
        subject.progress(f"reading every token at layer {site.layer}", chunk.start, len(train))
        batch = plain(train.take(chunk.indices, subject.device))
        with suppress(StopPass), edited(anatomy.module(site), keep_and_stop):
            hook.run(anatomy.model.base_model, batch)
        part = batch.at_changed(outputs.pop())
        yield part[:enough]
        if (enough := enough - len(part)) <= 0:
            return
