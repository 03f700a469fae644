"""What is put in place of an activation to measure a mask, or to control it."""

import torch
from torch import Tensor

from cdtrack_runner.engine.decoder import Decoder
from cdtrack_runner.engine.evaluation.effects import Replacement

SHUFFLES = ("shuffled_0", "shuffled_1", "shuffled_2")
RANDOM_MASKS = ("random_0", "random_1", "random_2")
RANDOM_REMOVALS = ("removed_0", "removed_1", "removed_2")


def constant(layer: int, activation: Tensor) -> Replacement:
    return Replacement(layer, lambda rows: activation.expand(rows.stop - rows.start, -1))


def gated(decoder: Decoder, split: str, gates: Tensor, keep_means: bool = False) -> Replacement:
    kept = (1 - gates) * decoder.means if keep_means else 0
    # Most 0/1 masks are another cell's too, and with all gates open every control is the mask itself.
    values = tuple(gates.tolist())
    same = decoder, values, keep_means and min(values) < 1
    return Replacement(decoder.layer, lambda rows: decoder.gated(split, rows, gates, kept), same)


def masked(decoder: Decoder, split: str, gates: Tensor, seed: int) -> dict[str, Replacement]:
    """The replacements that depend on the mask."""
    generator = torch.Generator().manual_seed(seed)
    shuffled = {name: _permuted(gates, decoder.gateable, generator) for name in SHUFFLES}
    return {
        "soft": gated(decoder, split, gates),
        "hard": gated(decoder, split, (gates > 0.5).to(gates)),
        **{
            name: gated(decoder, split, z, keep_means=True)
            for name, z in {"centred": gates, **shuffled}.items()
        },
    }


def baseline(decoder: Decoder, split: str, train_mean: Tensor) -> Replacement:
    """What a mask's worth is judged against: the mean or, if the error is kept, all gates closed."""
    if decoder.true is None:
        return constant(decoder.layer, train_mean)
    return gated(decoder, split, torch.zeros_like(decoder.matrix[:, 0]))


def removed(decoder: Decoder, true: Tensor, chosen: Tensor) -> Replacement:
    """The test activations themselves, with the concepts `chosen` (K,) moved to their train means."""
    concepts = chosen.nonzero()[:, 0]

    def moved(rows: slice) -> Tensor:
        return true[rows].to(chosen.device) - decoder.deviation("test", rows, concepts)

    same = (decoder, tuple(concepts.tolist())) if len(concepts) else ("untouched", decoder.layer)
    return Replacement(decoder.layer, moved, same)


def of_task(decoder: Decoder, true: Tensor, gates: Tensor, seed: int) -> dict[str, Replacement]:
    """A task's further ones. Its controls draw among the live concepts, since a dead one would be no rival."""
    generator = torch.Generator().manual_seed(seed)
    made = {"removed": removed(decoder, true, gates > 0.5)}
    for mask, removal in zip(RANDOM_MASKS, RANDOM_REMOVALS, strict=True):
        drawn = _permuted(gates, decoder.live, generator)
        made |= {
            mask: gated(decoder, "test", drawn, keep_means=True),
            removal: removed(decoder, true, drawn > 0.5),
        }
    return made


def _permuted(gates: Tensor, among: Tensor, generator: torch.Generator) -> Tensor:
    places = among.nonzero()[:, 0]
    return gates.index_put(
        (places,), gates[places[torch.randperm(len(places), generator=generator).to(places.device)]]
    )
