"""Tables with a row for every token, which may be larger than memory."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Self

import torch
from torch import Tensor

_ROWS = 4096
# torch keeps pinned memory for reuse, so whole tables do not go through it.
_MOST_PINNED_BYTES = 2**28


class FileTable:
    """A table that is written to a temporary file and then memory-mapped, so that it may be larger than memory."""

    def __enter__(self) -> Self:
        self._file = tempfile.NamedTemporaryFile(prefix="cdtrack-")
        self._rows = 0
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, rows: Tensor) -> None:
        self._file.write(rows.detach().cpu().contiguous().numpy().tobytes())
        self._rows += len(rows)
        self._shape, self._dtype = rows.shape[1:], rows.dtype

    def tensor(self) -> Tensor:
        """The rows so far. The tensor stays valid after the `with` block has deleted the file."""
        self._file.flush()
        size = self._rows * self._shape.numel()
        return torch.from_file(self._file.name, False, size, dtype=self._dtype).view(self._rows, *self._shape)


def sent(rows: Tensor, device: torch.device) -> Tensor:
    """Copies the rows to the device without blocking.

    A plain copy to a GPU would wait until it had done all earlier work.
    """
    if not rows.is_cpu or device.type == "cpu" or rows.nbytes > _MOST_PINNED_BYTES:
        return rows.to(device)
    if device.type == "cuda":
        rows = torch.empty_like(rows, pin_memory=True, memory_format=torch.contiguous_format).copy_(rows)
    return rows.to(device, non_blocking=True)


def pieces(count: int, size: int = _ROWS) -> Iterator[slice]:
    """Slices that cover `count` rows. There is always one, so that a table without rows gives an empty result of the right shape."""
    return (slice(start, min(start + size, count)) for start in range(0, max(count, 1), size))


def column_means(table: Tensor, of: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
    """Each column's mean of `of(rows)`, in float64."""
    return torch.stack([of(part.double()).sum(0) for part in table.split(_ROWS)]).sum(0) / len(table)
