"""Documents to three disjoint splits of passages, in one pass and bounded memory.

Every random choice is a hash of the seed and the text, so the order of the documents does not matter.
"""

import hashlib
import heapq
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.identity import digest
from cdtrack.domain.plan import Dataset, Passage, Sample
from cdtrack.study.spec import Data
from cdtrack.study.text import sources

log = logging.getLogger(__name__)

CHARACTERS_PER_TOKEN = 6
BLOCK = 8
# A source's pool has this many times the passages that it must give, so that whole documents can be dealt out.
_POOL = 4
_FEW_DOCUMENTS = 10
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han are written without spaces: each character counts as a word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f"
_TWO_WORDS = re.compile(rf"\s|[{_UNSPACED}].|.[{_UNSPACED}]")
_UP_TO_LAST_SPACE = re.compile(r".*\s", re.DOTALL)
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True, order=True)
class _Candidate:
    document: bytes
    block: int
    text: str


def cut(document: str, size: int) -> Iterator[str]:
    start = 0
    while found := _NOT_SPACE.search(document, start):
        start = found.start()
        last = len(document) - start <= size
        whole_words = None if last else _UP_TO_LAST_SPACE.match(document, start, start + size + 1)
        stop = whole_words.end() if whole_words else start + size
        passage = document[start:stop].rstrip()
        is_short_tail = last and len(document) > size and 2 * len(passage) < size
        if _TWO_WORDS.search(passage) and not is_short_tail:
            yield passage
        start = stop


def _hash(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _text_hash(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class _Pool:
    """The distinct passages with the lowest hashes: a uniform sample."""

    def __init__(self, seed: int, size: int) -> None:
        self._seed, self._size = seed, size
        self._heap: list[int] = []
        self._kept: dict[int, _Candidate] = {}

    def offer(self, text_hash: bytes, candidate: _Candidate) -> None:
        # Negated, since the heap gives up its smallest.
        key = -int.from_bytes(_hash(self._seed, text_hash))
        if key in self._kept:
            self._kept[key] = min(self._kept[key], candidate)
        elif len(self._heap) < self._size:
            heapq.heappush(self._heap, key)
            self._kept[key] = candidate
        elif key > self._heap[0]:
            del self._kept[heapq.heapreplace(self._heap, key)]
            self._kept[key] = candidate

    def drawn(self) -> list[_Candidate]:
        return [self._kept[key] for key in sorted(self._kept, reverse=True)]


def sample(data: Data, seeds: Sequence[int]) -> Sample:
    chosen: dict[int, list[tuple[str, int, _Candidate]]] = {seed: [] for seed in seeds}
    digests = []
    in_blocks: set[str] = set()
    streams = [sources.documents(source) for source in data.sources]
    for index, source in enumerate(data.sources):
        count = len(data.sources)
        needs = {split: size // count + (index < size % count) for split, size in data.sizes.items()}
        pools = {seed: _Pool(seed, _POOL * sum(needs.values()) + 16 * BLOCK) for seed in seeds}
        digests.append(_fill(pools.values(), streams[index], CHARACTERS_PER_TOKEN * data.tokens))
        for seed, pool in pools.items():
            # What an earlier source gave, and the rest of those documents, could land in another split here.
            taken = {part for _, _, earlier in chosen[seed] for part in (earlier.text, earlier.document)}
            fresh = [c for c in pool.drawn() if c.text not in taken and c.document not in taken]
            dealt = _divide(fresh, needs, seed, source.label, in_blocks)
            chosen[seed] += [(split, index, candidate) for split in needs for candidate in dealt[split]]
    for label in sorted(in_blocks):
        log.warning(
            "%s has too few documents to give each split its own, so it is divided in blocks of %d passages. "
            "Splits then share documents, and `kl_se` treats each block as one.",
            label,
            BLOCK,
        )
    datasets = {seed: _dataset(chosen[seed], seed) for seed in seeds}
    tested = min(len({p.document for p in one.passages if p.split == "test"}) for one in datasets.values())
    if tested < min(_FEW_DOCUMENTS, data.test // BLOCK):
        log.warning(
            "The test split comes from only %d documents, so `kl_se` and the intervals are rough or undefined. "
            "Add documents; for plain text, set `document` to 'paragraph'.",
            tested,
        )
    return Sample(datasets, digests)


def _fill(pools: Iterable[_Pool], documents: Iterable[str], size: int) -> str:
    """Gives a digest of the documents, whatever their order."""
    total = 0
    for document in documents:
        document_hash = _text_hash(document)
        total += int.from_bytes(document_hash)
        for place, text in enumerate(cut(document, size)):
            text_hash, candidate = _text_hash(text), _Candidate(document_hash, place // BLOCK, text)
            for pool in pools:
                pool.offer(text_hash, candidate)
    return digest(documents=total)


def _divide(
    pool: list[_Candidate], needs: Mapping[str, int], seed: int, label: str, in_blocks: set[str]
) -> dict[str, list[_Candidate]]:
    if dealt := _deal([replace(candidate, block=0) for candidate in pool], needs, seed):
        return dealt
    if dealt := _deal(pool, needs, seed):
        in_blocks.add(label)
        return dealt
    needed = sum(needs.values())
    raise CdtrackError(
        f"{label} has too little text: {len(pool):,} distinct passages of its own, where the splits need {needed:,} "
        "and a few to spare. Add text, or lower data.train, data.calibration, data.test or data.tokens."
    )


def _deal(pool: list[_Candidate], needs: Mapping[str, int], seed: int) -> dict[str, list[_Candidate]] | None:
    """Whole units (documents or blocks) go to the splits: in proportion, or failing that, just enough."""
    sizes: dict[tuple[bytes, int], int] = defaultdict(int)
    for candidate in pool:
        sizes[candidate.document, candidate.block] += 1
    shuffled = sorted(sizes, key=lambda unit: _hash(seed, *unit))
    for stretch in (len(pool) / max(1, sum(needs.values())), 1):
        units, split_of = iter(shuffled), {}
        for split in ("test", "calibration"):
            held = 0
            while held < stretch * needs[split] and (unit := next(units, None)):
                split_of[unit] = split
                held += sizes[unit]
        dealt = {
            split: [c for c in pool if split_of.get((c.document, c.block), "train") == split][:need]
            for split, need in needs.items()
        }
        if all(len(dealt[split]) == need for split, need in needs.items()):
            return dealt
    return None


def _dataset(chosen: list[tuple[str, int, _Candidate]], seed: int) -> Dataset:
    passages: list[Passage] = []
    positions: dict[str, int] = defaultdict(int)
    documents: dict[tuple[bytes, int], int] = {}
    for split, source, candidate in sorted(
        chosen, key=lambda one: _hash(seed, "order", _text_hash(one[2].text))
    ):
        document = documents.setdefault((candidate.document, candidate.block), len(documents))
        passages.append(Passage(split, positions[split], source, document, candidate.text))
        positions[split] += 1
    return Dataset(digest(passages=[astuple(passage) for passage in passages]), passages)
