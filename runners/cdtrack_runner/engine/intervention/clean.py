"""What the model computes when nothing is changed: the sites' activations, and the last block's output."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from cdtrack_runner.engine.errors import require_finite
from cdtrack_runner.engine.intervention.chunks import Chunk, Chunker, Split
from cdtrack_runner.engine.intervention.network import Network
from cdtrack_runner.engine.intervention.recordings import RecordingCache
from cdtrack_runner.engine.progress import Progress
from cdtrack_runner.engine.site import Site
from cdtrack_runner.engine.tables import sent


class CleanActivations:
    """Runs each split through the model once, when it is first needed, and keeps the tables.

    At all positions, the tables of calibration and test are kept in temporary files.
    """

    def __init__(
        self,
        network: Network,
        splits: Mapping[str, Split],
        sites: Collection[Site],
        chunker: Chunker,
        recordings: RecordingCache,
        progress: Progress,
    ) -> None:
        self._network, self._splits, self._sites = network, splits, sorted(sites)
        self._chunker, self._recordings, self._progress = chunker, recordings, progress
        # By split, and then by site. None stands for the last block's output.
        self._tables: dict[str, dict[Site | None, Tensor]] = {}
        self._known_finite: set[tuple[str, Site | None]] = set()

    def at(self, site: Site, split: str) -> Tensor:
        """(changed rows, d)"""
        return self._table(split, site)

    def final(self, split: str) -> Tensor:
        """(measured rows, d): the last block's output."""
        return self._table(split, None)

    def at_chunk(self, site: Site, chunk: Chunk) -> Tensor:
        return sent(self.at(site, chunk.split.name)[chunk.changed_rows], chunk.split.device)

    def final_of(self, chunk: Chunk) -> Tensor:
        return sent(self.final(chunk.split.name)[chunk.measured_rows], chunk.split.device)

    def read(self, split: str) -> None:
        """Runs the split through the model now, unless that has been done."""
        if split not in self._tables:
            self._tables[split] = dict(
                zip([*self._sites, None], self._read(self._splits[split]), strict=True)
            )

    def _table(self, split: str, site: Site | None) -> Tensor:
        """Checks only the table that is asked for, so that NaN in a late layer does not fail an early one."""
        if (split, site) not in self._known_finite:
            self.read(split)
            what = "the last block's output" if site is None else f"the activations of layer {site.layer}"
            require_finite(self._tables[split][site], what)
            self._known_finite.add((split, site))
        return self._tables[split][site]

    def _read(self, split: Split) -> list[Tensor]:
        """A table for each site, and then the last block's output."""
        # Only the recordings of calibration and test are cached: train is rarely resumed, and counterfactuals never
        # are. A split that is not cached, and has one row for each example, is read in order of length, which saves
        # padding.
        is_resumed = split.name in ("calibration", "test")
        by_length = not is_resumed and split.examples.changed is None
        order = (
            split.examples.attention_mask.sum(1).argsort(stable=True)
            if by_length
            else torch.arange(len(split))
        )

        def read_chunk(chunk: Chunk) -> list[Tensor]:
            self._progress(f"reading {split.name}", chunk.start, len(split))
            if not is_resumed:
                recording = self._network.record(
                    split.examples.take(order[chunk.indices], split.device), None
                )
            else:
                recording = self._recordings.of(chunk)
            return [*(recording.activations[site] for site in self._sites), recording.final]

        tables = split.concatenate(map(read_chunk, self._chunker.chunks(split)))
        if not by_length:
            return tables
        original_order = order.argsort().to(split.device)
        return [table[original_order] for table in tables]
