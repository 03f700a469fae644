"""An input is a sample of text, or a task's rows, as one tokenizer reads it. Here it becomes the engine's examples."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Protocol

from torch import Tensor

from cdtrack.domain.catalogue import ALL, SPLITS
from cdtrack.domain.plan import Input
from cdtrack_runner.engine import examples, positions, task_examples
from cdtrack_runner.engine.examples import Examples
from cdtrack_runner.engine.model import loading
from cdtrack_runner.engine.progress import Progress

log = logging.getLogger(__name__)


class InputStore(Protocol):
    """Where the text, the tokenizers and the resulting token ids are kept."""

    def definition(self, input_id: str) -> Input: ...

    def tokenizer_files(self, tokenizer_id: str) -> dict[str, bytes]: ...

    def passages(self, dataset_id: str, split: str) -> Sequence[Any]:
        """The split's passages in order, each with its `text` and the number of its `document`."""

    def task_examples(self, input_id: str, split: str) -> Sequence[Any]:
        """A task's usable rows in this split. Each is a `task_examples.TaskExample`, with its passage's `position`."""

    def task_pages(self, input_id: str) -> Iterator[Sequence[Any]]:
        """The task's usable rows of all splits, a page at a time, sorted by `split` and then by `position`."""

    def token_ids(self, input_id: str, tokenize: Callable[[], Examples]) -> Examples:
        """The input's stored examples. If there are none, it first stores `examples.held_out(tokenize())`."""


@dataclass(frozen=True)
class TokenizedInput:
    id: str
    definition: Input
    examples: Examples
    # For each train example, the position of its passage in the train split. Some passages give no example.
    train_passages: Sequence[int]
    train_spans: Tensor | None = None  # at all positions: each token's characters in its passage

    def changed_positions(self) -> dict[str, Tensor]:
        """For each split, (n, T): the tokens that the rows of codes belong to. They go into a dictionary's file.

        Empty if only the target is changed.
        """
        return {
            f"changed.{split}": batch.changed
            for split, batch in self.examples.items()
            if batch.changed is not None
        }


class Inputs:
    """Gives inputs as `TokenizedInput`s, and caches the few that were used last."""

    def __init__(self, store: InputStore, progress: Progress) -> None:
        self.store, self._progress = store, progress
        self._at_target = lru_cache(4)(self._read)
        self._at_all_positions = lru_cache(2)(self._read_at_all_positions)
        self.token_texts = lru_cache(4)(self._token_texts)

    def get(self, input_id: str, positions: str = "target") -> TokenizedInput:
        return self._at_all_positions(input_id) if positions == ALL else self._at_target(input_id)

    def forget(self) -> None:
        self._at_target.cache_clear()
        self._at_all_positions.cache_clear()

    def token_ids(self, input_id: str) -> Examples:
        """The input's examples, read from the store and not from the cache. Missing ones are made and stored first."""
        return self.store.token_ids(input_id, partial(self._tokenize, input_id))

    def _read(self, input_id: str) -> TokenizedInput:
        definition, splits = self.store.definition(input_id), self.token_ids(input_id)
        # Only a task has a `reading`, which is the hash of its token ids.
        if definition.reading:
            train_passages = [row.position for row in self.store.task_examples(input_id, "train")]
        elif (kept := splits["train"].passage) is not None:
            train_passages = kept.tolist()
        else:
            train_passages = list(range(len(splits["train"])))
        return TokenizedInput(input_id, definition, splits, train_passages)

    def _read_at_all_positions(self, input_id: str) -> TokenizedInput:
        """The same examples, with the activation changed at every token rather than at the target alone."""
        at_target = self._at_target(input_id)
        definition, tokenizer = at_target.definition, self.tokenizer(at_target.definition)
        passages = self.store.passages(definition.dataset_id, "train")
        texts = [passages[position].text for position in at_target.train_passages]
        special_ids = positions.special_ids(tokenizer)
        return replace(
            at_target,
            examples=positions.at_all(at_target.examples, definition.kind, special_ids, definition.seed),
            train_spans=positions.spans(tokenizer, texts, at_target.examples["train"]),
        )

    def _token_texts(self, input_id: str) -> list[str]:
        """The text of each token of the vocabulary, by its id."""
        return examples.token_texts(self.tokenizer(self.store.definition(input_id)))

    def tokenizer(self, definition: Input) -> Any:
        return loading.tokenizer_of_files(self.store.tokenizer_files(definition.tokenizer_id))

    def _tokenize(self, input_id: str) -> Examples:
        definition = self.store.definition(input_id)
        if definition.reading:
            # A task's rows were already tokenized when the study was planned.
            rows = {split: self.store.task_examples(input_id, split) for split in SPLITS}
            return task_examples.batches(rows, definition.kind, definition.tokens)
        self._progress("tokenizing", 0, 1)
        tokenizer, splits, left_out = self.tokenizer(definition), {}, 0
        for split in SPLITS:
            passages = self.store.passages(definition.dataset_id, split)
            texts = [passage.text for passage in passages]
            documents = [passage.document for passage in passages]
            splits[split] = examples.tokenize(
                tokenizer, texts, documents, definition.kind, definition.tokens, definition.seed
            )
            left_out += len(passages) - len(splits[split])
        if left_out:
            log.warning("%d passages are left out, since they have no token to predict.", left_out)
        return splits
