"""From a mask's gates to the activations that go back into the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from cdtrack_runner.engine import codes as any_codes
from cdtrack_runner.engine.dictionaries.autoencoder import SparseDictionary
from cdtrack_runner.engine.dictionaries.dictionary import AnyDictionary
from cdtrack_runner.engine.examples import MEAN, ZERO, counterfactual_of
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.tables import sent

# Decoders are stacked for one product only if each has at most this many numbers in its codes.
_MOST_STACKED = 2**19


@dataclass(frozen=True, eq=False)
class Decoder:
    """Gives the masked reconstruction â(z) = (z ⊙ c) @ matrix + offset, for gates z and an activation's codes c.

    Three methods make decoders that do more:

    - `under`: with a task's ablation, whose activation is a' and whose codes are c', the result is
      `a' + (z ⊙ (c - c')) @ matrix`. So closing every gate ablates the site.
    - `keeping_error`: the dictionary's error on the clean activation a, which is a - â(1), is added. So opening
      every gate gives a itself, except in transfer.
    - `aligned`: for transfer, `matrix` and `offset` lead from the source's codes to the target's activations.
    """

    site: Site
    codes: Mapping[str, Any]  # by split: (rows, K)
    matrix: Tensor  # (K, d)
    offset: Tensor  # (d,)
    # For transfer: the alignment's weight and bias, under the names that they have in the cell's file.
    alignment: dict[str, Tensor] = field(default_factory=dict)
    clean: Mapping[str, Tensor] | None = None  # by split: the activations a, if the error is kept
    # For transfer with the error kept: the decoder of the target's dictionary, whose error is the one that is
    # added. Adding the aligned source's error instead would put back everything that the source fails to predict.
    target: "Decoder | None" = None
    ablation: str = ZERO
    base: Callable[[str, slice], Tensor] | None = None  # gives a' for a split's name and some of its rows

    @staticmethod
    def of(site: Site, dictionary: AnyDictionary) -> "Decoder":
        kind = SparseDecoder if isinstance(dictionary, SparseDictionary) else Decoder
        return kind(site, dictionary.codes, dictionary.atoms, dictionary.offset)

    @staticmethod
    def aligned(
        site: Site, source: AnyDictionary, target: AnyDictionary, tensors: Mapping[str, Tensor]
    ) -> "Decoder":
        """Decodes the source's codes into the target's checkpoint, by the alignment among a transfer cell's `tensors`."""
        alignment = {name: tensor for name, tensor in tensors.items() if "alignment" in name}
        if isinstance(source, SparseDictionary):
            return SparseDecoder(site, source.codes, source.atoms, source.offset, alignment)
        offset = alignment["alignment_bias"] @ target.atoms + target.offset
        return Decoder(site, source.codes, alignment["alignment"] @ target.atoms, offset, alignment)

    def under(self, ablation: str, base: Callable[[str, slice], Tensor] | None = None) -> "Decoder":
        """This decoder under the named ablation. `base` gives the ablation's activations a'.

        Without a `base`, the decoder gives only the difference from a'.
        """
        if ablation == ZERO:
            return self
        return replace(self, ablation=ablation, base=base, offset=torch.zeros_like(self.offset))

    def keeping_error(self, clean: Mapping[str, Tensor], target: AnyDictionary) -> "Decoder":
        """This decoder with the reconstruction error added back.

        `clean` has the activations of the checkpoint that is run, by split, and `target` is that checkpoint's
        dictionary.
        """
        of_target = Decoder.of(self.site, target).under(self.ablation) if self.alignment else None
        return replace(self, clean=clean, target=of_target, base=None)

    @property
    def is_plain(self) -> bool:
        """Whether the output is just the gated atoms plus the offset, with no kept error and no task's ablation."""
        return self.clean is None and self.ablation == ZERO

    @property
    def keeps_error(self) -> bool:
        return self.clean is not None

    @cached_property
    def live(self) -> Tensor:
        """(K,): true for the concepts that can affect the output. A dense dictionary's others are zero atoms."""
        return self.matrix.any(1)

    @property
    def gateable(self) -> Tensor:
        """(K,): the concepts whose gates are fitted. The others' gates are 0."""
        return torch.ones_like(self.live)

    @cached_property
    def means(self) -> Tensor:
        """(K,): each concept's mean code on train. Zero under a task's ablation, where the codes in use are c - c'."""
        if self.ablation != ZERO:
            return self.matrix.new_zeros(len(self.matrix))
        return self._train_means()

    def _train_means(self) -> Tensor:
        return self.codes["train"].mean(0)

    @cached_property
    def l0(self) -> float:
        """How many concepts fire on a row of the test split, on average."""
        return float(any_codes.frequencies(self.codes["test"]).sum())

    def decode(self, codes: Tensor) -> Tensor:
        return torch.nn.functional.linear(codes, self.matrix.T, self.offset)

    def codes_at(self, split: str, rows: slice) -> Any:
        """The codes that the gates multiply, on the device: c or, under a task's ablation, c - c'."""
        codes = self._on_device(self.codes[split][rows])
        if self.ablation == ZERO:
            return codes
        ablated = self.codes[MEAN] if self.ablation == MEAN else self.codes[counterfactual_of(split)][rows]
        ablated = self._on_device(ablated)
        return codes - ablated if isinstance(codes, Tensor) else codes.minus(ablated)

    def _on_device(self, rows: Any) -> Any:
        """Sparse codes are kept on the CPU. At all positions, so are the dense tables of calibration and test."""
        return sent(rows, self.matrix.device) if isinstance(rows, Tensor) else rows.to(self.matrix.device)

    def base_at(self, split: str, rows: slice) -> Tensor:
        """(rows, d): the ablation's activations a'."""
        assert self.base
        return self.base(split, slice(*rows.indices(len(self.codes[split]))[:2]))

    def gated(self, split: str, rows: slice, gates: Tensor, ablated: Tensor | None = None) -> Tensor:
        """â(z): (rows, d) for gates (K,), and (rows, m, d) for gates (m, K).

        As a gate closes, its concept's code moves to that concept's value in `ablated` (K,), by default zero.
        """

        def for_each_mask(values: Tensor) -> Tensor:
            return values[:, None] if gates.ndim == 2 and values.ndim == 2 else values

        def with_ablated(gated_codes: Tensor) -> Tensor:
            return gated_codes if ablated is None else gated_codes + (1 - gates) * ablated

        codes = for_each_mask(self.codes_at(split, rows))
        if self.base:
            return for_each_mask(self.base_at(split, rows)) + (gates * codes) @ self.matrix
        if self.clean is None:
            return self.decode(with_ablated(gates * codes))
        clean = for_each_mask(self._on_device(self.clean[split][rows]))
        if self.target is None:
            return clean + with_ablated((gates - 1) * codes) @ self.matrix
        error = clean - for_each_mask(self.target.decode(self.target.codes_at(split, rows)))
        return self.decode(with_ablated(gates * codes)) + error

    def contribution(self, split: str, rows: slice, concepts: Tensor, ablated: Tensor) -> Tensor:
        """(rows, d): what the activation loses if the `concepts`, given by index, get their codes from `ablated` (K,)."""
        return (self.codes_at(split, rows)[:, concepts] - ablated[concepts]) @ self.matrix[concepts]

    def slopes(
        self,
        split: str,
        rows: slice,
        by_activation: Tensor,
        members: Tensor | None = None,
        centred: bool = False,
    ) -> Tensor:
        """(n, K) in float64: each example's gradient with respect to the gates, by the chain rule.

        `by_activation` (rows, d) is the gradient with respect to the activations. `members` says which rows belong
        to each example, as `Rows.members` gives it. If `centred`, a closing gate moves its code to the train mean,
        and not to zero.
        """
        origin = self.codes["train"].double().mean(0) if centred and self.ablation == ZERO else 0
        by_code = by_activation.double() @ self.matrix.double().T
        terms = (self.codes_at(split, rows).double() - origin) * by_code
        return terms if members is None else members.double() @ terms


class SparseDecoder(Decoder):
    """The decoder of a sparse autoencoder. It never makes a dense table of codes.

    For transfer, its alignment maps reconstructions and not codes, and so is d x d rather than K x K.
    """

    @cached_property
    def live(self) -> Tensor:
        """(K,): true for the concepts that fire on calibration. A fit cannot tell whether the others matter."""
        return any_codes.fire_on_calibration(self.codes).to(self.matrix.device)

    @property
    def gateable(self) -> Tensor:
        return self.live

    def _train_means(self) -> Tensor:
        return any_codes.means(self.codes["train"]).to(self.matrix)

    def gated(self, split: str, rows: slice, gates: Tensor, ablated: Tensor | None = None) -> Tensor:
        if gates.ndim == 2:
            return torch.stack([self.gated(split, rows, mask, ablated) for mask in gates], 1)
        codes = self.codes_at(split, rows)
        stand_in = 0 if ablated is None else ((1 - gates) * ablated) @ self.matrix
        clean = None if self.clean is None else self._on_device(self.clean[split][rows])
        if clean is not None and self.target is None:
            return clean + codes.scale[:, None] * (codes.product(self.matrix, gates - 1) + stand_in)
        decoded = self._align(codes.restored(codes.product(self.matrix, gates) + stand_in + self.offset))
        decoded = decoded + self.alignment.get("activation_alignment_bias", 0)
        if clean is None or self.target is None:
            return decoded + self.base_at(split, rows) if self.base else decoded
        return decoded + clean - self.target.gated(split, rows, torch.ones_like(gates))

    def contribution(self, split: str, rows: slice, concepts: Tensor, ablated: Tensor) -> Tensor:
        codes, chosen = (
            self.codes_at(split, rows),
            self.matrix.new_zeros(len(self.matrix)).index_fill(0, concepts, 1),
        )
        stand_in = ablated[concepts] @ self.matrix[concepts]
        return self._align(codes.scale[:, None] * (codes.product(self.matrix, chosen) - stand_in))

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
        example_of_entry = codes.rows if members is None else members.argmax(0)[codes.rows]
        by_example = by_output if members is None else members.to(by_output) @ by_output
        terms = (codes.values * codes.dots(by_output, self.matrix)).double()
        slopes = terms.new_zeros(len(by_example), codes.k).index_put(
            (example_of_entry, codes.concepts.long()), terms, accumulate=True
        )
        return slopes - self.means * (by_example @ self.matrix.T).double() if centred else slopes

    def _align(self, values: Tensor) -> Tensor:
        return values @ self.alignment["activation_alignment"] if self.alignment else values


def side_by_side(decoders: Sequence[Decoder], split: str) -> Callable[[slice, Tensor], Tensor]:
    """Decodes many masks at once. Returns a function from a slice of rows and gates (m, K) to activations (rows, m, d).

    Mask i is decoded by `decoders[i]`. To save matrix products, consecutive masks with the same decoder, such as
    those that differ only in their penalty, share one product. Consecutive small dense decoders with equally many
    masks share one batched product.
    """

    def can_stack(decoder: Decoder) -> bool:
        codes = decoder.codes[split]
        # At all positions the codes lie in files, and a stack of them would not fit in memory.
        if not torch.is_tensor(codes) or decoder.keeps_error:
            return False
        return (len(codes) * decoder.matrix.shape[1] if decoder.base else codes.numel()) <= _MOST_STACKED

    mask_counts = [(decoder, len(list(same))) for decoder, same in groupby(decoders)]
    parts: list[Callable[[slice, Tensor], Tensor]] = []
    masks_of_part: list[int] = []
    for (stackable, count), alike in groupby(mask_counts, lambda pair: (can_stack(pair[0]), pair[1])):
        members = [decoder for decoder, _ in alike]
        if stackable and len(members) > 1:
            parts.append(_stacked(members, split))
            masks_of_part.append(count * len(members))
        else:
            parts += [partial(decoder.gated, split) for decoder in members]
            masks_of_part += [count] * len(members)
    if len(parts) == 1:
        return parts[0]
    return lambda rows, gates: torch.cat(
        [part(rows, its_gates) for part, its_gates in zip(parts, gates.split(masks_of_part), strict=True)], 1
    )


def _stacked(decoders: Sequence[Decoder], split: str) -> Callable[[slice, Tensor], Tensor]:
    """What `side_by_side` returns, as one batched product. The decoders are dense, and have equally many masks."""
    matrices = torch.stack([decoder.matrix for decoder in decoders])
    offsets = torch.stack([decoder.offset for decoder in decoders])[:, None]
    codes = torch.stack([decoder.codes_at(split, slice(None)) for decoder in decoders])
    # A subject has one ablation, so either all decoders have a base or none has.
    bases = (
        torch.stack([decoder.base_at(split, slice(None)) for decoder in decoders])
        if decoders[0].base
        else None
    )

    def decode(rows: slice, gates: Tensor) -> Tensor:
        gated = codes[:, rows, None] * gates.unflatten(0, (len(decoders), -1))[:, None]
        decoded = torch.baddbmm(offsets, gated.flatten(1, 2), matrices).unflatten(1, gated.shape[1:3])
        if bases is not None:
            decoded = decoded + bases[:, rows, None]
        return decoded.transpose(0, 1).flatten(1, 2)

    return decode
