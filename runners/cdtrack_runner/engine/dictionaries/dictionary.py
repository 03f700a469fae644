"""A site's activations as a sum of K concepts: what all methods have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cdtrack_runner.engine import tables
from cdtrack_runner.engine.codes import fire_on_calibration
from cdtrack_runner.engine.dictionaries import nnls, registry
from cdtrack_runner.engine.dictionaries.autoencoder import Autoencoder, SparseDictionary
from cdtrack_runner.engine.errors import EngineError, require_finite

# Equal inputs in different batches give activations that differ by up to this share of their length.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Fit:
    """What a method returns, in float64: at most K atoms, of any length and in any order."""

    atoms: Tensor  # (rank, d)
    offset: Tensor  # (d,)
    # (d, rank) for a linear method; otherwise the function `encode` gives the codes
    encoder: Tensor | None = None
    iterations: int = 0
    converged: bool = True
    # (rank, any): the rows that non-negative least squares fits, if they are not the atoms. `nmf_signed` has these.
    basis: Tensor | None = None
    is_numbered: bool = False  # whether the atoms must keep their order and signs, as neurons do


@dataclass(frozen=True)
class Dictionary:
    """A dense dictionary with its codes: an activation is about `codes @ atoms + offset`."""

    atoms: Tensor  # (K, d): unit rows, largest mean squared train code first, then zero rows up to K
    offset: Tensor  # (d,)
    encoder: Tensor | None  # (d, K)
    codes: Mapping[str, Tensor]  # by split, and also for a task's ablation; each (changed rows, K)
    basis: Tensor | None = None

    @property
    def stored(self) -> Tensor:
        """The concepts that get rows in the database: for a dense dictionary, all."""
        return torch.arange(len(self.atoms))

    def pack(self) -> dict[str, Tensor]:
        parts = {"atoms": self.atoms, "offset": self.offset, "encoder": self.encoder, "basis": self.basis}
        return {name: part for name, part in parts.items() if part is not None} | self.pack_codes()

    def pack_codes(self) -> dict[str, Tensor]:
        return {f"codes.{split}": codes for split, codes in self.codes.items()}

    @staticmethod
    def unpack(tensors: Mapping[str, Tensor]) -> "Dictionary":
        codes = {
            name.removeprefix("codes."): tensor
            for name, tensor in tensors.items()
            if name.startswith("codes.")
        }
        return Dictionary(
            tensors["atoms"], tensors["offset"], tensors.get("encoder"), codes, tensors.get("basis")
        )

    def to(self, device: torch.device, all_positions: bool = False) -> "Dictionary":
        moved = {name: tensor.to(device) for name, tensor in self._moving(all_positions).items()}
        return self.unpack(self.pack() | moved)

    def bytes_moved(self, all_positions: bool) -> int:
        """The bytes that `to` puts on the device."""
        return sum(tensor.nbytes for tensor in self._moving(all_positions).values())

    def _moving(self, all_positions: bool) -> dict[str, Tensor]:
        """The tensors that `to` moves. At all positions, the codes of calibration and test are too large to move."""
        staying = ("calibration", "test") if all_positions else ()
        return {name: tensor for name, tensor in self.pack().items() if not name.endswith(staying)}


AnyDictionary = Dictionary | SparseDictionary


def unpack(tensors: Mapping[str, Tensor]) -> AnyDictionary:
    return (SparseDictionary if "encoder_weight" in tensors else Dictionary).unpack(tensors)


@dataclass(frozen=True)
class Quality:
    """How a dictionary's fit went. It is stored with the dictionary."""

    rank: int  # the number of live concepts: see `Decoder.live`
    iterations: int
    converged: bool
    train_nmse: float | None
    dead_share: float | None = None  # the share of a sparse dictionary's concepts that do not fire


def fit(
    method: str, activations: Mapping[str, Tensor], k: int, seed: int, all_positions: bool = False
) -> tuple[AnyDictionary, Quality]:
    """Fits the method on the train split, and encodes every split: at all positions, a few rows at a time."""
    train = activations["train"]
    # The method gets a copy, since a plug-in from another package may write to its argument.
    returned = registry.find(method).fit(
        train.to(torch.float64, copy=True), k, torch.Generator().manual_seed(seed)
    )
    _require_shapes(method, returned, k, train.shape[1])
    if isinstance(returned, Autoencoder):
        return of_autoencoder(returned.to(train.device, train.dtype), activations)
    if not all_positions:
        return _arranged(method, returned, activations, k)
    of_train, quality = _arranged(method, returned, {"train": train}, k)
    return applied(method, of_train, activations, quality)[0], quality


def _arranged(
    method: str, returned: Fit, activations: Mapping[str, Tensor], k: int
) -> tuple[Dictionary, Quality]:
    """Brings a method's fit into the common form of `Dictionary`, and encodes the activations.

    Atoms get unit length, are sorted by their mean squared code on train, and are padded with zeros up to K. A
    linear method's signs are arbitrary, so each is chosen to give the codes a positive skew.
    """
    train = activations["train"]
    tensors = {
        name: value.detach().to(train.device, torch.float64)
        for name, value in vars(returned).items()
        if torch.is_tensor(value)
    }
    fitted = _unit_atoms(replace(returned, **tensors))  # type: ignore[arg-type]
    # Rounded first, so that the codes are those of the atoms that we store.
    fitted = replace(fitted, atoms=fitted.atoms.to(train.dtype).double())
    codes = {split: encode(method, fitted, values) for split, values in activations.items()}

    order = codes["train"].square().mean(0).argsort(descending=True, stable=True)
    sign = torch.ones_like(order)
    if fitted.is_numbered:
        order = order.sort().values
    elif fitted.encoder is not None:
        skew = (codes["train"] - codes["train"].mean(0)).pow(3).mean(0)
        sign = torch.where(skew < 0, -1, 1)

    def arranged(columns: Tensor) -> Tensor:
        padded = torch.nn.functional.pad((columns * sign)[:, order], (0, k - len(order)))
        return require_finite(padded.to(train.dtype), f"the {registry.name_of(method)} dictionary")

    dictionary = Dictionary(
        arranged(fitted.atoms.T).T.contiguous(),
        fitted.offset.to(train.dtype),
        None if fitted.encoder is None else arranged(fitted.encoder),
        {split: arranged(values) for split, values in codes.items()},
        None if fitted.basis is None else arranged(fitted.basis.T).T.contiguous(),
    )
    error = nmse(train, codes["train"] @ fitted.atoms + fitted.offset)
    return dictionary, Quality(len(order), fitted.iterations, fitted.converged, error)


def of_autoencoder(
    autoencoder: Autoencoder, activations: Mapping[str, Tensor]
) -> tuple[SparseDictionary, Quality]:
    """Encodes the activations with an autoencoder that is already trained, and measures its error on train."""
    sparse = SparseDictionary(
        autoencoder, {split: autoencoder.encode(values) for split, values in activations.items()}
    )
    live = int(fire_on_calibration(sparse.codes).count_nonzero())
    error = nmse(activations["train"], lambda rows: sparse.reconstruction("train", rows))
    return sparse, Quality(live, 0, True, error, 1 - len(sparse.stored) / len(sparse.atoms))


def applied(
    method: str, dictionary: AnyDictionary, activations: Mapping[str, Tensor], quality: Quality
) -> tuple[AnyDictionary, Quality]:
    """Encodes other activations with a fitted dictionary. The quality's error becomes that on their train split."""
    if isinstance(dictionary, SparseDictionary):
        sparse, new_quality = of_autoencoder(dictionary.autoencoder, activations)
        return sparse, replace(quality, rank=new_quality.rank, train_nmse=new_quality.train_nmse)

    def codes_of(values: Tensor) -> Tensor:
        parts = (values[rows].to(dictionary.atoms.device) for rows in tables.pieces(len(values)))
        return torch.cat([encode(method, dictionary, part).to(values) for part in parts])

    codes = {
        split: require_finite(codes_of(values), f"the {registry.name_of(method)} codes")
        for split, values in activations.items()
    }
    error = nmse(activations["train"], codes["train"] @ dictionary.atoms + dictionary.offset)
    return replace(dictionary, codes=codes), replace(quality, train_nmse=error)


def encode(method: str, fitted: Fit | Dictionary, activations: Tensor) -> Tensor:
    """The activations' codes (n, K), in float64: by the linear encoder, the method's `encode`, or least squares."""
    values = activations.double() - fitted.offset.double()
    if fitted.encoder is not None:
        return values @ fitted.encoder.double()
    if not fitted.atoms.any():
        return values.new_zeros(len(values), len(fitted.atoms))
    module = registry.find(method)
    if hasattr(module, "encode"):
        # The zero atoms that fill a dictionary up to K come last.
        atoms = fitted.atoms[fitted.atoms.any(1)].double()
        codes = module.encode(atoms, values)
        if not torch.is_tensor(codes) or codes.shape != (len(values), len(atoms)):
            raise _unusable_method(
                method, f"`encode` must give a tensor of shape {(len(values), len(atoms))}"
            )
        return torch.nn.functional.pad(codes.detach().to(values), (0, len(fitted.atoms) - len(atoms)))
    if not hasattr(module, "encoded_part"):
        raise _unusable_method(method, "`Fit` has no encoder, so it needs a function `encode`")
    basis = (fitted.atoms if fitted.basis is None else fitted.basis).double()
    return nnls.solve(basis @ basis.T, module.encoded_part(values) @ basis.T)


def nmse(activations: Tensor, reconstruction: Tensor | Callable[[slice], Tensor]) -> float | None:
    """The normalised mean squared error: the squared error over the variance, or None if there is no variance.

    `reconstruction` is a table, or a function that gives a slice of that table's rows.
    """
    return nmse_of(activations)(reconstruction)


def nmse_of(activations: Tensor) -> Callable[[Tensor | Callable[[slice], Tensor]], float | None]:
    """`nmse` as a function of the reconstruction alone, so that the variance is computed once."""
    mean = tables.column_means(activations)
    variation = _squared_distance(activations, lambda _: mean)
    if variation <= _ROUNDING**2 * (variation + len(activations) * float(mean.square().sum())):
        return lambda _: None
    return lambda reconstruction: (
        _squared_distance(
            activations, reconstruction if callable(reconstruction) else reconstruction.__getitem__
        )
        / variation
    )


def equal_within_rounding(activations: Tensor, vector: Tensor) -> bool:
    """Whether the activations all equal `vector`, but for float32's rounding."""
    size = _squared_distance(activations, lambda _: torch.zeros_like(vector))
    return _squared_distance(activations, lambda _: vector) <= _ROUNDING**2 * size


def _squared_distance(activations: Tensor, other: Callable[[slice], Tensor]) -> float:
    """The sum of the squared differences, a few rows at a time. `other` gives what to subtract from those rows."""
    pairs = ((activations[rows], other(rows)) for rows in tables.pieces(len(activations)))
    return sum(
        float(part.to(subtracted.device, torch.float64, copy=True).sub_(subtracted).square_().sum())
        for part, subtracted in pairs
    )


def _require_shapes(method: str, returned: object, k: int, width: int) -> None:
    """Checks what a method returned. With a plug-in's wrong shape, broadcasting could give wrong numbers silently."""
    if not isinstance(returned, Fit | Autoencoder):
        raise _unusable_method(
            method, f"`fit` gives a {type(returned).__name__}, and not a Fit or an Autoencoder"
        )
    rank = min(k, len(returned.atoms)) if isinstance(returned, Fit) else k
    shapes = {"atoms": (rank, width), "offset": (width,), "encoder": (width, rank), "threshold": (rank,)}
    shapes |= {"encoder_weight": (rank, width), "encoder_bias": (rank,), "encoder_offset": (width,)}
    for name, shape in shapes.items():
        value = getattr(returned, name, None)
        if value is not None and not (torch.is_tensor(value) and value.shape == shape):
            raise _unusable_method(method, f"`{name}` must be a tensor of shape {shape}, with K = {k}")


def _unusable_method(method: str, fault: str) -> EngineError:
    return EngineError(
        f"The method {registry.name_of(method)} cannot be used: its {fault}. Mend it, and raise its version."
    )


def _unit_atoms(fitted: Fit) -> Fit:
    lengths = fitted.atoms.norm(dim=1)
    alive = lengths != 0
    encoder = None if fitted.encoder is None else (fitted.encoder * lengths)[:, alive]
    basis = None if fitted.basis is None else (fitted.basis / lengths[:, None])[alive]
    return replace(fitted, atoms=(fitted.atoms / lengths[:, None])[alive], encoder=encoder, basis=basis)
