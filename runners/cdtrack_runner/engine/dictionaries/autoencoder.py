"""Sparse autoencoders: those that `topk` trains, and saved ones that a study brings along."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.codes import SparseCodes, frequencies
from cdtrack_runner.engine.errors import EngineError, require_finite
from cdtrack_runner.engine.kernels import linear

# The most non-zero codes that one split may have. Each takes 8 bytes.
MOST_CODES = 100_000_000
_NUMBERS_AT_ONCE = 2**23
# What SAELens adds to a standard deviation before it divides by it.
_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class Autoencoder:
    """A ReLU, JumpReLU or TopK autoencoder.

    An activation a has the preactivations `(a - encoder_offset) @ encoder_weight.T + encoder_bias`. A concept's
    code is its preactivation if that is positive, above `threshold` and among the `active` largest. Otherwise it is
    zero.
    """

    atoms: Tensor  # (K, d), of any length
    offset: Tensor  # (d,)
    encoder_weight: Tensor  # (K, d)
    encoder_bias: Tensor  # (K,)
    encoder_offset: Tensor  # (d,)
    threshold: Tensor | None = None  # (K,)
    active: int = 0  # the most concepts that may fire on one activation; 0 for no limit
    # What is done to each activation first, and undone after decoding:
    centred: bool = False  # the mean of its coordinates is subtracted
    standardised: bool = False  # it is divided by the standard deviation of its coordinates
    rescaled: bool = False  # its length becomes √d

    def pack(self) -> dict[str, Tensor]:
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        return {name: torch.as_tensor(value) for name, value in values.items() if value is not None}

    @staticmethod
    def unpack(tensors: Mapping[str, Tensor]) -> "Autoencoder":
        present = {part.name: tensors[part.name] for part in fields(Autoencoder) if part.name in tensors}
        values = {name: tensor if tensor.ndim else tensor.item() for name, tensor in present.items()}
        return Autoencoder(**values)  # type: ignore[arg-type]

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Autoencoder":
        moved = {
            name: tensor.detach().to(device, dtype) for name, tensor in self.pack().items() if tensor.ndim
        }
        return replace(self, **moved)  # type: ignore[arg-type]

    def encode(self, activations: Tensor) -> SparseCodes:
        """The codes are returned on the CPU, whichever device computes them."""
        parts, count = [], 0
        for rows in tables.pieces(len(activations), max(1, _NUMBERS_AT_ONCE // len(self.atoms))):
            parts.append(SparseCodes.of(*self.dense_codes(activations[rows])).to(torch.device("cpu")))
            if (count := count + len(parts[-1].values)) > MOST_CODES:
                raise EngineError(
                    f"{count // rows.stop:,} of the autoencoder's concepts fire on each token here, and a split may have "
                    f"{MOST_CODES:,} codes. Check that it belongs to this site, or use fewer examples or tokens."
                )
        return SparseCodes.joined(parts)

    def relative_error(self, activations: Tensor) -> float:
        """The squared reconstruction error over the activations' variance. Above 1, their mean would do better."""
        codes = self.encode(activations).to(self.atoms.device)
        values = activations.to(self.atoms)
        error = float((codes.restored(codes.product(self.atoms) + self.offset) - values).square().sum())
        variance = float((values - values.mean(0)).square().sum())
        return error / variance if variance else 0

    def dense_codes(self, activations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The codes (n, K), and each activation's scale and shift."""
        values = activations.to(self.atoms)
        shift = values.mean(1) if self.centred else torch.zeros_like(values[:, 0])
        values, scale = values - shift[:, None], torch.ones_like(shift)
        if self.standardised:
            scale = values.std(1)
            values = values / (scale[:, None] + _EPSILON)
        elif self.rescaled:
            scale = values.square().mean(1).sqrt()
            scale = torch.where(scale > 0, scale, 1)
            values = values / scale[:, None]
        codes = linear(values - self.encoder_offset, self.encoder_weight, self.encoder_bias)
        codes = require_finite(codes, "the autoencoder's codes").relu_()
        if self.threshold is not None:
            codes = codes * (codes > self.threshold)
        if self.active:
            largest, concepts = codes.topk(self.active, sorted=False)
            codes = torch.zeros_like(codes).scatter_(1, concepts, largest)
        return codes, scale, shift


@dataclass(frozen=True, eq=False)
class SparseDictionary:
    """An autoencoder with its codes. Unlike those of a dense `Dictionary`, its concepts are never reordered."""

    autoencoder: Autoencoder
    codes: Mapping[str, SparseCodes] = field(default_factory=dict)  # by split

    @property
    def atoms(self) -> Tensor:
        return self.autoencoder.atoms

    @property
    def offset(self) -> Tensor:
        return self.autoencoder.offset

    @cached_property
    def stored(self) -> Tensor:
        """The indices of the concepts that fire in some split. Only these get rows in the database."""
        return torch.stack([frequencies(codes) for codes in self.codes.values()]).any(0).nonzero()[:, 0]

    def reconstruction(self, split: str, rows: slice = slice(None)) -> Tensor:
        codes = self.codes[split][rows].to(self.atoms.device)
        return codes.restored(codes.product(self.atoms) + self.offset)

    def pack(self) -> dict[str, Tensor]:
        return self.autoencoder.pack() | self.pack_codes()

    def pack_codes(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for split, codes in self.codes.items()
            for name, tensor in codes.pack(f"codes.{split}").items()
        }

    @staticmethod
    def unpack(tensors: Mapping[str, Tensor]) -> "SparseDictionary":
        k = len(tensors["atoms"])
        tables = [name.removesuffix(".starts") for name in tensors if name.endswith(".starts")]
        codes = {table.removeprefix("codes."): SparseCodes.unpack(tensors, table, k) for table in tables}
        return SparseDictionary(Autoencoder.unpack(tensors), codes)

    def to(self, device: torch.device, all_positions: bool = False) -> "SparseDictionary":
        """Moves the autoencoder. The codes stay on the CPU."""
        return replace(self, autoencoder=self.autoencoder.to(device))

    def bytes_moved(self, all_positions: bool) -> int:
        """The bytes that `to` puts on the device."""
        return sum(tensor.nbytes for tensor in self.autoencoder.pack().values())
