"""A site's activations as a sum of K concepts: what all methods have in common."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.dictionaries import nnls
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import SPLITS

# Equal inputs in different batches give activations that differ by up to this share of their length.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Fit:
    """What a method returns, in float64: at most K atoms, of any length and in any order."""

    atoms: Tensor  # (rank, d)
    offset: Tensor  # (d,)
    encoder: Tensor | None = None  # (d, rank) for a linear method; otherwise `encode` gives the codes
    iterations: int = 0
    converged: bool = True
    basis: Tensor | None = None  # (rank, any): what `encode` solves against, if not the atoms


@dataclass(frozen=True)
class Dictionary:
    atoms: Tensor  # (K, d): unit rows by falling train energy, then zero rows
    offset: Tensor  # (d,)
    encoder: Tensor | None  # (d, K)
    codes: Mapping[str, Tensor]  # by split: (changed positions, K)
    basis: Tensor | None = None

    def pack(self) -> dict[str, Tensor]:
        parts = {"atoms": self.atoms, "offset": self.offset, "encoder": self.encoder, "basis": self.basis}
        codes = {f"codes.{split}": codes for split, codes in self.codes.items()}
        return {name: part for name, part in parts.items() if part is not None} | codes

    @staticmethod
    def unpack(tensors: Mapping[str, Tensor]) -> "Dictionary":
        codes = {split: tensors[f"codes.{split}"] for split in SPLITS}
        return Dictionary(
            tensors["atoms"], tensors["offset"], tensors.get("encoder"), codes, tensors.get("basis")
        )

    def to(self, device: torch.device, all_positions: bool = False) -> "Dictionary":
        """At all positions, the codes of calibration and test are too many, and stay where they are."""
        staying = ("codes.calibration", "codes.test") if all_positions else ()
        return self.unpack(
            {name: one if name in staying else one.to(device) for name, one in self.pack().items()}
        )


@dataclass(frozen=True)
class Quality:
    rank: int
    iterations: int
    converged: bool
    train_nmse: float | None


def fit(
    method: str, activations: Mapping[str, Tensor], k: int, seed: int, all_positions: bool = False
) -> tuple[Dictionary, Quality]:
    """Fit on the train split, and encode every split: at all positions, a few rows at a time."""
    train = activations["train"]
    if all_positions:
        of_train, quality = fit(method, {"train": train}, k, seed)
        return applied(method, of_train, activations)[0], quality
    fitted = _unit_atoms(_method(method).fit(train.double(), k, torch.Generator().manual_seed(seed)))
    # Rounded first, so that the codes are those of the atoms that we store.
    fitted = replace(fitted, atoms=fitted.atoms.to(train.dtype).double())
    codes = {split: encode(method, fitted, values) for split, values in activations.items()}

    order = codes["train"].square().mean(0).argsort(descending=True, stable=True)
    sign = torch.ones_like(order)
    if fitted.encoder is not None:
        skew = (codes["train"] - codes["train"].mean(0)).pow(3).mean(0)
        sign = torch.where(skew < 0, -1, 1)

    def arranged(columns: Tensor) -> Tensor:
        padded = torch.nn.functional.pad((columns * sign)[:, order], (0, k - len(order)))
        return require_finite(padded.to(train.dtype), f"the {method} dictionary")

    dictionary = Dictionary(
        arranged(fitted.atoms.T).T.contiguous(),
        fitted.offset.to(train.dtype),
        None if fitted.encoder is None else arranged(fitted.encoder),
        {split: arranged(values) for split, values in codes.items()},
        None if fitted.basis is None else arranged(fitted.basis.T).T.contiguous(),
    )
    error = nmse(train, codes["train"] @ fitted.atoms + fitted.offset)
    return dictionary, Quality(len(order), fitted.iterations, fitted.converged, error)


def applied(
    method: str, dictionary: Dictionary, activations: Mapping[str, Tensor]
) -> tuple[Dictionary, float | None]:
    """The same concepts, with the codes of other examples; and its error on their train split."""

    def codes_of(values: Tensor) -> Tensor:
        parts = (values[rows].to(dictionary.atoms.device) for rows in tables.pieces(len(values)))
        return torch.cat([encode(method, dictionary, part).to(values) for part in parts])

    codes = {
        split: require_finite(codes_of(values), f"the {method} codes")
        for split, values in activations.items()
    }
    error = nmse(activations["train"], codes["train"] @ dictionary.atoms + dictionary.offset)
    return replace(dictionary, codes=codes), error


def encode(method: str, fitted: Fit | Dictionary, activations: Tensor) -> Tensor:
    """(n, K), in float64."""
    values = activations.double() - fitted.offset.double()
    if fitted.encoder is not None:
        return values @ fitted.encoder.double()
    if not len(fitted.atoms):
        return values[:, :0]
    basis = (fitted.atoms if fitted.basis is None else fitted.basis).double()
    return nnls.solve(basis @ basis.T, _method(method).encoded_part(values) @ basis.T)


def nmse(activations: Tensor, reconstruction: Tensor | Callable[[slice], Tensor]) -> float | None:
    """None if the activations do not vary. A function gives some rows of the reconstruction."""
    mean = tables.column_means(activations)
    if equal_within_rounding(activations, mean):
        return None
    rebuilt = reconstruction if callable(reconstruction) else reconstruction.__getitem__
    return _squared_distance(activations, rebuilt) / _squared_distance(activations, lambda _: mean)


def equal_within_rounding(activations: Tensor, vector: Tensor) -> bool:
    size = _squared_distance(activations, lambda _: torch.zeros_like(vector))
    return _squared_distance(activations, lambda _: vector) <= _ROUNDING**2 * size


def _squared_distance(activations: Tensor, other: Callable[[slice], Tensor]) -> float:
    pairs = ((activations[rows], other(rows)) for rows in tables.pieces(len(activations)))
    return sum(float((own.to(theirs.device).double() - theirs).square().sum()) for own, theirs in pairs)


def _method(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.methods.{name}")


def _unit_atoms(fitted: Fit) -> Fit:
    lengths = fitted.atoms.norm(dim=1)
    alive = lengths != 0
    encoder = None if fitted.encoder is None else (fitted.encoder * lengths)[:, alive]
    basis = None if fitted.basis is None else (fitted.basis / lengths[:, None])[alive]
    return replace(fitted, atoms=(fitted.atoms / lengths[:, None])[alive], encoder=encoder, basis=basis)
