"""The activations that are put in place of the clean ones, to measure a mask and its controls.

`measures` names them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from cdtrack_runner.engine import codes
from cdtrack_runner.engine.ablations import Ablation, ZeroAblation
from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.examples import ZERO
from cdtrack_runner.engine.site import Site

SHUFFLES = ("shuffled_0", "shuffled_1", "shuffled_2")
RANDOM_MASKS = tuple(f"random_{draw}" for draw in range(32))
RANDOM_REMOVALS = ("removed_0", "removed_1", "removed_2")
# The identity of a replacement that changes nothing.
UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Replacement:
    site: Site
    activations: Callable[[slice], Tensor]  # from some changed rows of the split to (rows, d)
    # Replacements with the same identity are equal, so only one of them is run. None if there is no such claim.
    identity: Hashable = None


def ablated(site: Site, split: str, ablation: Ablation) -> Replacement:
    """The whole activation is ablated."""
    return Replacement(site, partial(ablation.values, site, split))


def gated(decoder: Decoder, split: str, gates: Tensor, ablation: Ablation | None = None) -> Replacement:
    """The masked reconstruction, in which a closed gate gives the ablation's code: by default zero."""
    stand_in = ablation or ZeroAblation(decoder.offset)
    # Different cells often have the same mask, above all once it is rounded, and the identity lets it run once. The
    # identity leaves out `ablation` where that changes nothing: if all gates are open, or if the decoder is already
    # under a task's ablation.
    values = tuple(gates.tolist())
    identity = decoder, values, stand_in if min(values) < 1 and decoder.ablation == ZERO else None
    return Replacement(
        decoder.site, lambda rows: decoder.gated(split, rows, gates, stand_in.codes(decoder)), identity
    )


def removed(decoder: Decoder, clean: Tensor, chosen: Tensor, ablation: Ablation) -> Replacement:
    """The `clean` test activations, with only the concepts `chosen` (K,) ablated."""
    concepts = chosen.nonzero()[:, 0]

    def without_them(rows: slice) -> Tensor:
        lost = decoder.contribution("test", rows, concepts, ablation.codes(decoder))
        return clean[rows].to(chosen.device) - lost

    identity = (decoder, tuple(concepts.tolist()), ablation, "removed") if len(concepts) else UNCHANGED
    return Replacement(decoder.site, without_them, identity)


def baseline(decoder: Decoder, split: str, ablation: Ablation) -> Replacement:
    """What a mask's worth is judged against: the ablated site or, if the error is kept, all gates closed."""
    if decoder.keeps_error:
        return gated(decoder, split, torch.zeros_like(decoder.matrix[:, 0]))
    return ablated(decoder.site, split, ablation)


def of_mask(decoder: Decoder, gates: Tensor, ablation: Ablation, seed: int) -> dict[str, Replacement]:
    """The replacements "soft", "hard", "centred" and `SHUFFLES` of one mask on test. `measures` defines them."""
    generator = torch.Generator().manual_seed(seed)
    return {
        "soft": gated(decoder, "test", gates),
        "hard": gated(decoder, "test", (gates > 0.5).to(gates)),
        "centred": gated(decoder, "test", gates, ablation),
        **{
            name: gated(decoder, "test", _permuted(gates, decoder.gateable, generator), ablation)
            for name in SHUFFLES
        },
    }


def of_task(
    decoder: Decoder, clean: Tensor, gates: Tensor, ablation: Ablation, seed: int
) -> dict[str, Replacement]:
    """The extra replacements that a task's mask gets.

    - "removed" ablates the concepts that the mask selects, and `RANDOM_REMOVALS` ablate as many random concepts.
    - `RANDOM_MASKS` give the mask's gates to random concepts.
    - "by_variance" gives the mask's largest gates to the concepts whose codes vary most.

    Random concepts are drawn among the live ones, since a dead one would make the control too easy to beat.
    """
    generator = torch.Generator().manual_seed(seed)
    replacements = {"removed": removed(decoder, clean, gates > 0.5, ablation)}
    # Under the paper's rule only three random masks are drawn, so that new results equal those already stored.
    masks = RANDOM_MASKS[: len(RANDOM_REMOVALS)] if decoder.ablation == ZERO else RANDOM_MASKS
    for mask, removal in zip_longest(masks, RANDOM_REMOVALS):
        drawn = _permuted(gates, decoder.live, generator)
        replacements[mask] = gated(decoder, "test", drawn, ablation)
        if removal:
            replacements[removal] = removed(decoder, clean, drawn > 0.5, ablation)
    train = decoder.codes["train"]
    variances = (codes.means(train, torch.square) - codes.means(train).square()).to(gates) * decoder.live
    by_variance = gates.index_put(
        (variances.argsort(descending=True, stable=True),), gates.sort(descending=True).values
    )
    return replacements | {"by_variance": gated(decoder, "test", by_variance, ablation)}


def _permuted(gates: Tensor, among: Tensor, generator: torch.Generator) -> Tensor:
    """The gates, shuffled among the concepts for which `among` (K,) is true."""
    concepts = among.nonzero()[:, 0]
    shuffled = concepts[torch.randperm(len(concepts), generator=generator).to(concepts.device)]
    return gates.index_put((concepts,), gates[shuffled])
