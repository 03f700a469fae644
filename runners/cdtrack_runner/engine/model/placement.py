"""On which devices a model's weights are kept, and in which dtype.

The activations are always float32, on the first device.

By default all weights are float32 and on that device. To fit a larger model, its matrices may be rounded or kept on
further devices. Each is then **fetched**, which is converted and copied back, whenever the model's code reads it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cdtrack_runner.engine.model.hooks import surround

# The share of a further device's memory that weights may take. The rest is for what goes into its products and comes out of them.
_WEIGHTS_SHARE = 0.8


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: str = "float32"  # of the weight matrices; embeddings stay in float32
    # Other devices that hold matrices, each with its bytes of memory.
    further: Mapping[torch.device, int] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        return self.dtype == "float32" and not self.further


class _Fetched(nn.Module):
    """Hands a matrix to the model's own code in float32 and on the computing device, wherever it lies."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def forward(self, matrix: Tensor) -> Tensor:
        fetched: Any = matrix.to(self._device, _widened(matrix))
        if fetched is not matrix:
            fetched.fetch_again = partial(self.forward, matrix)
        return fetched


@contextmanager
def _keeping_no_fetched_matrix() -> Iterator[None]:
    """The backward pass fetches each matrix again. Autograd would otherwise keep them all, in float32 and on one device."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        whole = tensor if tensor._base is None else tensor._base
        if fetch_again := getattr(whole, "fetch_again", None):
            view = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: fetch_again().as_strided(*view)
        # Detached, since an output that its own autograd node refers to would never be freed.
        kept = tensor.detach()
        return lambda: kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        yield


def place(model: Any, placement: Placement) -> None:
    place_all_but_matrices(model, placement)
    place_matrices(model, placement)


def place_all_but_matrices(model: Any, placement: Placement) -> None:
    """The first half of `place`.

    The matrices stay as they were loaded, so the model can still be run without rounding.
    """
    device, matrices = placement.device, set() if placement.is_plain else _matrices(model)
    for weight in model.parameters():
        if id(weight) not in matrices:
            # Copied, since the weight may still be mapped from its file, which a training run could overwrite.
            weight.data = weight.data.to(device, _widened(weight), copy=True)
    for module in list(model.modules()):
        # A module may also multiply with its child's matrix itself, as Mamba's mixer does.
        near = (weight for part in (module, *module.children()) for weight in part.parameters(recurse=False))
        if not matrices.isdisjoint(map(id, near)):
            surround(module, _keeping_no_fetched_matrix)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device, _widened(buffer), copy=True))
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in matrices:
                parametrize.register_parametrization(module, name, _Fetched(device), unsafe=True)


def place_matrices(model: Any, placement: Placement) -> None:
    """The second half of `place`: rounds and moves the matrices, one at a time, so that the model is never in memory twice.

    The further devices are filled first, since the first device also has to hold the recordings.
    """
    dtype = getattr(torch, placement.dtype)
    room = {device: int(_WEIGHTS_SHARE * memory) for device, memory in placement.further.items()}
    holders: dict[int, list[Any]] = {}
    for module in model.modules():
        if isinstance(module, parametrize.ParametrizationList):
            holders.setdefault(id(module.original), []).append(module)
    for tied in holders.values():
        size = tied[0].original.numel() * dtype.itemsize
        device = next((other for other, free in room.items() if size <= free), placement.device)
        if device in room:
            room[device] -= size
        placed = nn.Parameter(tied[0].original.detach().to(device, dtype, copy=True), requires_grad=False)
        for holder in tied:
            holder.original = placed


def bytes_on_first_device(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters() if weight.device == model.device)


def bytes_of_copies(model: Any) -> int:
    """The most that copies of matrices take at one time, when they are fetched or rounded for a product."""
    matrices = _matrices(model)
    largest = max((weight.numel() for weight in model.parameters() if id(weight) in matrices), default=0)
    is_placed = any(map(parametrize.is_parametrized, model.modules()))
    # A mixture of experts fetches two stacks of matrices at once, at 4 bytes a weight. A copy in bfloat16 takes 2
    # bytes.
    return largest * (2 * 4 if is_placed else 2)


def _matrices(model: Any) -> set[int]:
    """The ids of the weight matrices and experts' stacks that may be rounded or moved.

    Embeddings stay, and so does the first parameter, from which transformers reads a model's device and type.
    """
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    staying = {id(next(model.parameters()))}
    for module in filter(None, (*embeddings, model.get_output_embeddings())):
        staying |= set(map(id, module.parameters()))
    return {id(weight) for weight in model.parameters() if weight.ndim in (2, 3)} - staying


def _widened(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
