"""One checkpoint reading one set of examples, and all that its cells share."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from cdtrack_runner.engine import kernels, positions, tables
from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.examples import Examples
from cdtrack_runner.engine.intervention import memory, network
from cdtrack_runner.engine.intervention.network import Recording
from cdtrack_runner.engine.intervention.replay import CausalRecording
from cdtrack_runner.engine.model.head import Anchor, in_pieces

T = TypeVar("T")
# Told the stage, and how much of how much is done. It may raise to stop the work.
Progress = Callable[[str, int, int], None]

# Of the translator and the alignment, and for passes where the size changes no result.
BATCH_SIZE = 32


@dataclass(frozen=True)
class Chunk:
    """Consecutive examples that go through the model together."""

    split: str
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class _Capture:
    activations: dict[int, Tensor]
    final: Tensor


class Activations:
    """At all positions, the calibration and test splits' tables lie in files, and not on the device."""

    def __init__(
        self,
        model: Any,
        kind: str,
        examples: Examples,
        layers: Sequence[int],
        memory_bytes: int,
        progress: Progress = lambda *_: None,
        site: str = "mlp",
    ) -> None:
        """`layers` are those that will be asked for, and `memory_bytes` is what the device may use."""
        examples = {split: network.fitted_to(model, batch) for split, batch in examples.items()}
        self.network = network.prepare(model, kind, examples["train"], site)
        self.head, self.device = self.network.head, self.network.device
        self.examples, self.layers, self.progress = examples, frozenset(layers), progress
        self.all_positions = examples["train"].changed is not None
        self.changed = {split: positions.Rows(one.changed, self.device) for split, one in examples.items()}
        self.measured = {split: positions.Rows(one.measured, self.device) for split, one in examples.items()}
        tokens = examples["train"].input_ids.shape[1]
        self.limits = memory.limits(
            model, tokens, self.network.is_one_token, memory_bytes, self.all_positions
        )
        self._captures: dict[str, _Capture] = {}
        self._recordings: dict[Chunk, Recording] = {}
        self._latest: tuple[Chunk, Recording] | None = None
        self._shared: dict[Hashable, Any] = {}

    def size(self, split: str) -> int:
        return len(self.examples[split])

    def read(self, split: str) -> None:
        """Run the split through the model now, rather than when it is first needed."""
        self._captured(split)

    def activation(self, split: str, layer: int) -> Tensor:
        """(changed positions, d)"""
        return self.once(
            ("activation", split, layer),
            lambda: require_finite(
                self._captured(split).activations[layer], f"the activations of layer {layer}"
            ),
        )

    def final(self, split: str) -> Tensor:
        """(measured positions, d): the last block's untouched output."""
        return self.once(
            ("final", split), lambda: require_finite(self._captured(split).final, "the last block's output")
        )

    def changed_rows(self, chunk: Chunk) -> slice:
        return self.changed[chunk.split].of(chunk.rows)

    def measured_rows(self, chunk: Chunk) -> slice:
        return self.measured[chunk.split].of(chunk.rows)

    def activation_of(self, chunk: Chunk, layer: int) -> Tensor:
        return self.activation(chunk.split, layer)[self.changed_rows(chunk)].to(self.device)

    def final_of(self, chunk: Chunk) -> Tensor:
        return self.final(chunk.split)[self.measured_rows(chunk)].to(self.device)

    def where_measured(self, chunk: Chunk, values: Tensor) -> Tensor:
        """Of the chunk's changed rows, those that are measured too."""
        batch = self.examples[chunk.split]
        if batch.changed is None or batch.measured is not None:
            return values
        targets = self.once(("targets", chunk.split), lambda: positions.target_rows(batch).to(self.device))
        return values[targets[chunk.rows] - self.changed_rows(chunk).start]

    def labels(self, chunk: Chunk) -> tuple[Tensor, Tensor | None]:
        """The gold label at each measured position, and a task's foils."""

        def place() -> tuple[Tensor, Tensor | None]:
            batch = self.examples[chunk.split]
            foil = batch.foil if batch.has_foil else None
            return batch.labels.to(self.device), None if foil is None else foil.to(self.device)

        gold, foil = self.once(("labels", chunk.split), place)
        return gold[self.measured_rows(chunk)], None if foil is None else foil[chunk.rows]

    def anchor(self, split: str) -> Anchor:
        def compute() -> Anchor:
            parts = (
                self.head.anchor(part.to(self.device)) for part in self.final(split).split(self.limits.logits)
            )
            return Anchor(*self.joined(split, ([part.slope, part.level] for part in parts)))

        return self.once(("anchor", split), compute)

    def anchors(self, split: str) -> Callable[[slice | Tensor], Anchor]:
        """For some measured rows. What can be kept is computed now, since a fit may run in lower precision."""
        if self.head.output is not None or self.examples[split].measured is None:
            kept, device = self.anchor(split), self.device
            return lambda rows: kept[rows].to(device)
        # Without a linear head, an anchor is as large as the vocabulary.
        head, final, device = self.head, self.final(split), self.device
        return kernels.precision("float32")(lambda rows: head.anchor(final[rows].to(device)))

    def by_position(self, chunk: Chunk, function: Callable[[slice, Tensor], Tensor], final: Tensor) -> Tensor:
        """(measured, m), from a function of a few of the split's measured rows and their part of `final`."""
        first, size = self.measured_rows(chunk).start, max(1, self.limits.logits // final.shape[1])
        return in_pieces(
            lambda rows, part: function(slice(first + rows.start, first + rows.stop), part),
            final,
            list(tables.pieces(len(final), size)),
        )

    def loss(self, chunk: Chunk, function: Callable[[slice, Tensor], Tensor], final: Tensor) -> Tensor:
        """The same for each example, (n, m), with every measured position weighing alike."""
        return self.measured[chunk.split].shares(chunk.rows, self.by_position(chunk, function, final))

    def margin(self, chunk: Chunk, final: Tensor) -> Tensor:
        """A task's m (measured, m), from the last block's output. For plain text it is the gold label's log-probability."""
        (gold, foil), first = self.labels(chunk), self.measured_rows(chunk).start
        if foil is not None and self.head.output is not None:
            return self.head.margin(final, gold, foil)

        def margin(rows: slice, part: Tensor) -> Tensor:
            own = slice(rows.start - first, rows.stop - first)
            return self.head.margin(part, gold[own], None if foil is None else foil[own])

        return self.by_position(chunk, margin, final)

    def clean_margin(self, split: str) -> Tensor:
        """(measured,): m in the untouched model."""

        def compute() -> Tensor:
            return torch.cat(
                [self.margin(chunk, self.final_of(chunk)[:, None])[:, 0] for chunk in self.chunks(split)]
            )

        return self.once(("margin", split), compute)

    def usable_precision(self, wanted: str) -> str:
        return self.once(
            ("precision", wanted),
            lambda: network.usable_precision(self.network, self.examples["train"], wanted),
        )

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def resume(self, chunk: Chunk, layer: int, variants: Tensor) -> Tensor:
        """The last block's output at the measured positions, with each of `variants` (changed, m, d) at the site."""
        return self.recording(chunk).resume(layer, variants)

    def resume_together(self, chunk: Chunk, variants: Mapping[int, Tensor]) -> Tensor:
        """The same for several layers, side by side from the lowest to the highest."""
        recording = self.recording(chunk)
        if isinstance(recording, CausalRecording):
            return recording.resume_together(variants)
        return torch.cat([recording.resume(layer, variants[layer]) for layer in sorted(variants)], 1)

    def chunks(self, split: str, batch_size: int = BATCH_SIZE, among: int | None = None) -> list[Chunk]:
        """Covers the split, or its first examples. The size divides the batch's, so that no work is wasted."""
        size = max(n for n in range(1, min(batch_size, self.limits.examples) + 1) if batch_size % n == 0)
        count = among or self.size(split)
        return [Chunk(split, start, min(start + size, count)) for start in range(0, count, size)]

    def portions(self, items: Sequence[T], chunk: Sized) -> Iterator[Sequence[T]]:
        """As many at a time as can be resumed together over the chunk."""
        size = max(1, self.limits.rows // len(chunk))
        return (items[start : start + size] for start in range(0, len(items), size))

    @property
    def keeps_recordings(self) -> bool:
        """Whether those of the calibration and test splits all fit in memory."""
        return (self.size("calibration") + self.size("test")) * self.limits.recording <= self.limits.kept

    def shrink(self) -> bool:
        """After running out of memory: compute less at once. False if that is not possible."""
        self._recordings.clear()
        self._latest = None
        smaller = self.limits.halved()
        self.limits = smaller or self.limits
        return smaller is not None

    def recording(self, chunk: Chunk) -> Recording:
        if chunk in self._recordings:
            return self._recordings[chunk]
        if self._latest is None or self._latest[0] != chunk:
            self._latest = None
            # A loop comes back to its own chunks in a cycle, where evicting one of them never pays.
            room = self.limits.kept - len(chunk) * self.limits.recording
            others = [kept for kept in self._recordings if kept.split != chunk.split]
            while others and self._bytes_kept() > room:
                del self._recordings[others.pop()]
            batch = self.examples[chunk.split].take(chunk.rows, self.device)
            self._latest = chunk, self.network.record(batch, min(self.layers))
            if self._bytes_kept() <= room:
                self._recordings[chunk] = self._latest[1]
        return self._latest[1]

    def _bytes_kept(self) -> int:
        return sum(recording.nbytes for recording in self._recordings.values())

    def _captured(self, split: str) -> _Capture:
        if split not in self._captures:
            self._captures[split] = self._capture(split)
        return self._captures[split]

    def _capture(self, split: str) -> _Capture:
        if self.all_positions:
            return self._capture_all(split)
        examples, chunks = self.examples[split], self.chunks(split)
        # Train is rarely resumed, so it goes by length, which saves padding.
        by_length = split == "train"
        order = (
            examples.attention_mask.sum(1).argsort(stable=True) if by_length else torch.arange(len(examples))
        )
        seen: list[list[Tensor]] = []
        layers = sorted(self.layers)
        for chunk in chunks:
            self.progress(f"reading {split}", chunk.start, len(examples))
            if by_length:
                recording = self.network.record(examples.take(order[chunk.rows], self.device), None)
            else:
                recording = self.recording(chunk)
            seen.append([*(recording.activations[layer] for layer in layers), recording.final])
        back = order.argsort().to(self.device)
        *activations, final = (torch.cat(parts)[back] for parts in zip(*seen, strict=True))
        return _Capture(dict(zip(layers, activations, strict=True)), final)

    def _capture_all(self, split: str) -> _Capture:
        layers, examples = sorted(self.layers), self.examples[split]

        def read(chunk: Chunk) -> list[Tensor]:
            self.progress(f"reading {split}", chunk.start, len(examples))
            if split == "train":
                recording = self.network.record(examples.take(chunk.rows, self.device), None)
            else:
                recording = self.recording(chunk)
            return [*(recording.activations[layer] for layer in layers), recording.final]

        *activations, final = self.joined(split, map(read, self.chunks(split)))
        return _Capture(dict(zip(layers, activations, strict=True)), final)

    def joined(self, split: str, parts: Iterable[list[Tensor]]) -> list[Tensor]:
        """Each part has the next rows of several tables."""
        if split == "train" or not self.all_positions:
            return [torch.cat(rows) for rows in zip(*parts, strict=True)]
        with ExitStack() as stack:
            files: list[tables.FileTable] = []
            for part in parts:
                files = files or [stack.enter_context(tables.FileTable()) for _ in part]
                for file, rows in zip(files, part, strict=True):
                    file.append(rows)
            return [file.tensor() for file in files]
