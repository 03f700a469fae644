"""From a mask's gates to the activations that go back into the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine import codes as any_codes
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary

# Numbers in one decoder's codes.
_MOST_STACKED = 2**19


@dataclass(frozen=True, eq=False)
class Decoder:
    """â(z) = (z ⊙ c) @ matrix + offset, and with the error kept, a - â(1) as well."""

    layer: int
    codes: Mapping[str, Any]  # by split: (rows, K)
    matrix: Tensor  # (K, d)
    offset: Tensor  # (d,)
    alignment: dict[str, Tensor] = field(default_factory=dict)  # for transfer, as its cells store it
    true: dict[str, Tensor] | None = None  # by split: the activations a, if the error is kept
    # For transfer, the error is the target dictionary's: its own would give back all that the source fails to predict.
    target: "Decoder | None" = None

    @staticmethod
    def of(layer: int, dictionary: AnyDictionary) -> "Decoder":
        kind = SparseDecoder if isinstance(dictionary, SparseDictionary) else Decoder
        return kind(layer, dictionary.codes, dictionary.atoms, dictionary.offset)

    @staticmethod
    def aligned(
        layer: int, source: AnyDictionary, target: AnyDictionary, alignment: Mapping[str, Tensor]
    ) -> "Decoder":
        """The source's concepts in the target's checkpoint. Other tensors may stand beside the alignment's."""
        own = {name: one for name, one in alignment.items() if "alignment" in name}
        if isinstance(source, SparseDictionary):
            return SparseDecoder(layer, source.codes, source.atoms, source.offset, own)
        offset = own["alignment_bias"] @ target.atoms + target.offset
        return Decoder(layer, source.codes, own["alignment"] @ target.atoms, offset, own)

    @cached_property
    def live(self) -> Tensor:
        """(K,): the concepts that a mask could need."""
        return self.matrix.any(1)

    @property
    def gateable(self) -> Tensor:
        """(K,): those whose gates are fitted. The others' are 0."""
        return torch.ones_like(self.live)

    @cached_property
    def means(self) -> Tensor:
        """(K,): of the train codes."""
        return self.codes["train"].mean(0)

    @cached_property
    def l0(self) -> float:
        """The concepts that fire on a row of the test split, on average."""
        return float(any_codes.frequencies(self.codes["test"]).sum())

    def decode(self, codes: Tensor) -> Tensor:
        return torch.nn.functional.linear(codes, self.matrix.T, self.offset)

    def codes_at(self, split: str, rows: slice) -> Any:
        return self.codes[split][rows].to(self.matrix.device)

    def gated(self, split: str, rows: slice, gates: Tensor, added: Tensor | float = 0) -> Tensor:
        """(rows, d) for gates (K,), and (rows, m, d) for gates (m, K). `added` goes on the gated codes."""

        def for_each_mask(values: Tensor) -> Tensor:
            return values[:, None] if gates.ndim == 2 else values

        codes = for_each_mask(self.codes_at(split, rows))
        if self.true is None:
            return self.decode(gates * codes + added if torch.is_tensor(added) else gates * codes)
        true = for_each_mask(self.true[split][rows].to(codes.device))
        if self.target is None:
            return true + ((gates - 1) * codes + added) @ self.matrix
        error = true - for_each_mask(self.target.decode(self.target.codes_at(split, rows)))
        return self.decode(gates * codes + added) + error

    def deviation(self, split: str, rows: slice, concepts: Tensor) -> Tensor:
        """(rows, d): what these concepts add to â beyond their train means."""
        return (self.codes_at(split, rows)[:, concepts] - self.means[concepts]) @ self.matrix[concepts]

    def slopes(
        self,
        split: str,
        rows: slice,
        by_activation: Tensor,
        members: Tensor | None = None,
        centred: bool = False,
    ) -> Tensor:
        """(n, K) in float64: each concept's term of â along a gradient (rows, d), summed over each example's rows.

        `members` is as `Rows` gives it. If `centred`, codes are taken from their train means.
        """
        about = self.codes["train"].double().mean(0) if centred else 0
        terms = (self.codes_at(split, rows).double() - about) * (
            by_activation.double() @ self.matrix.double().T
        )
        return terms if members is None else members.double() @ terms


class SparseDecoder(Decoder):
    """The same without a dense table of codes. An alignment acts on the reconstruction, and so is d x d."""

    @cached_property
    def live(self) -> Tensor:
        """A concept that never fires on calibration would close at no cost."""
        return any_codes.frequencies(self.codes["calibration"]).to(self.matrix.device) > 0

    @property
    def gateable(self) -> Tensor:
        return self.live

    @cached_property
    def means(self) -> Tensor:
        return any_codes.means(self.codes["train"]).to(self.matrix)

    def gated(self, split: str, rows: slice, gates: Tensor, added: Tensor | float = 0) -> Tensor:
        if gates.ndim == 2:
            return torch.stack([self.gated(split, rows, one, added) for one in gates], 1)
        codes, constant = self.codes_at(split, rows), added @ self.matrix if torch.is_tensor(added) else 0
        true = None if self.true is None else self.true[split][rows].to(gates.device)
        if true is not None and self.target is None:
            return true + codes.scale[:, None] * (codes.product(self.matrix, gates - 1) + constant)
        made = self._turned(codes.restored(codes.product(self.matrix, gates) + constant + self.offset))
        made = made + self.alignment.get("activation_alignment_bias", 0)
        if true is None or self.target is None:
            return made
        return made + true - self.target.gated(split, rows, torch.ones_like(gates))

    def deviation(self, split: str, rows: slice, concepts: Tensor) -> Tensor:
        codes, chosen = self.codes_at(split, rows), torch.zeros_like(self.means).index_fill(0, concepts, 1)
        moved = codes.product(self.matrix, chosen) - self.means[concepts] @ self.matrix[concepts]
        return self._turned(codes.scale[:, None] * moved)

    def slopes(
        self,
        split: str,
        rows: slice,
        by_activation: Tensor,
        members: Tensor | None = None,
        centred: bool = False,
    ) -> Tensor:
        codes = self.codes_at(split, rows)
        if self.alignment:
            by_activation = by_activation @ self.alignment["activation_alignment"].T
        by_output = by_activation * codes.scale[:, None]
        examples = codes.rows if members is None else members.argmax(0)[codes.rows]
        sums = by_output if members is None else members.to(by_output) @ by_output
        terms = (codes.values * codes.dots(by_output, self.matrix)).double()
        found = terms.new_zeros(len(sums), codes.k).index_put(
            (examples, codes.concepts.long()), terms, accumulate=True
        )
        return found - self.means * (sums @ self.matrix.T).double() if centred else found

    def _turned(self, values: Tensor) -> Tensor:
        return values @ self.alignment["activation_alignment"] if self.alignment else values


def side_by_side(decoders: Sequence[Decoder], split: str) -> Callable[[slice, Tensor], Tensor]:
    """From some rows, and gates (m, K) of which each belongs to one of these, to (rows, m, d).

    Neighbours with the same decoder, such as a cell's penalties, share a product. So do plain decoders with as many masks each.
    """

    def is_plain(decoder: Decoder) -> bool:
        codes = decoder.codes[split]
        # At all positions the codes lie in files, and a stack of them would not fit.
        return torch.is_tensor(codes) and decoder.true is None and codes.numel() <= _MOST_STACKED

    runs = [(decoder, len(list(same))) for decoder, same in groupby(decoders)]
    parts: list[Callable[[slice, Tensor], Tensor]] = []
    counts: list[int] = []
    for (plain, each), alike in groupby(runs, lambda run: (is_plain(run[0]), run[1])):
        members = [decoder for decoder, _ in alike]
        if plain and len(members) > 1:
            parts, counts = [*parts, _stacked(members, split)], [*counts, each * len(members)]
        else:
            parts, counts = (
                [*parts, *(partial(one.gated, split) for one in members)],
                counts + [each] * len(members),
            )
    if len(parts) == 1:
        return parts[0]
    return lambda rows, gates: torch.cat(
        [part(rows, own) for part, own in zip(parts, gates.split(counts), strict=True)], 1
    )


def _stacked(decoders: Sequence[Decoder], split: str) -> Callable[[slice, Tensor], Tensor]:
    matrices = torch.stack([one.matrix for one in decoders])
    offsets = torch.stack([one.offset for one in decoders])[:, None]
    codes = torch.stack([one.codes_at(split, slice(None)) for one in decoders])

    def decode(rows: slice, gates: Tensor) -> Tensor:
        gated = codes[:, rows, None] * gates.unflatten(0, (len(decoders), -1))[:, None]
        made = torch.baddbmm(offsets, gated.flatten(1, 2), matrices).unflatten(1, gated.shape[1:3])
        return made.transpose(0, 1).flatten(1, 2)

    return decode
