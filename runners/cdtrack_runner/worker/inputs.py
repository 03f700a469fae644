"""A model's examples: token ids that are read if stored and else made here, as one site and its positions see them."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from torch import Tensor

from cdtrack.audit import token_ids
from cdtrack.db import audits, shared, tables
from cdtrack.domain.catalogue import ALL, SPLITS
from cdtrack.tracking.artifacts import Damaged, Lost
from cdtrack_runner.engine import examples
from cdtrack_runner.engine import positions as engine_positions
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.examples import Examples
from cdtrack_runner.engine.intervention.activations import Progress
from cdtrack_runner.engine.model import loading
from cdtrack_runner.worker import retry
from cdtrack_runner.worker.shared_files import SharedFiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    id: str
    kind: str
    seed: int
    examples: Examples
    fit_input_id: str | None = None
    # Where some passages are left out: each train example's place among the passages.
    train_positions: Sequence[int] | None = None
    dtype: str = "float32"
    site: str = "mlp"
    positions: str = "target"
    train_spans: Tensor | None = None  # at all positions: where each token lies in its passage

    def position(self, train_row: int) -> int:
        return train_row if self.train_positions is None else self.train_positions[train_row]


class Inputs:
    def __init__(self, database: sa.Engine, files: SharedFiles, progress: Progress) -> None:
        self._database, self._files, self._progress = database, files, progress
        self._at_target, self._at_all = lru_cache(4)(self._read), lru_cache(2)(self._spread)
        self.token_texts = lru_cache(4)(self._token_texts)

    def get(self, input_id: str, site: str, positions: str) -> Input:
        return replace((self._at_all if positions == ALL else self._at_target)(input_id), site=site)

    def _spread(self, input_id: str) -> Input:
        given, row = (
            self._at_target(input_id),
            retry.database(shared.row, self._database, tables.inputs, input_id),
        )
        tokenizer, train = self._tokenizer(row), given.examples["train"]
        passages = retry.database(shared.passages, self._database, row.dataset_id, "train")
        texts = [passages[given.position(place)].text for place in range(len(train))]
        special = engine_positions.special_ids(tokenizer)
        return replace(
            given,
            examples=engine_positions.at_all(given.examples, given.kind, special, given.seed),
            positions=ALL,
            train_spans=engine_positions.spans(tokenizer, texts, train),
        )

    def _token_texts(self, input_id: str) -> list[str]:
        return examples.token_texts(
            self._tokenizer(retry.database(shared.row, self._database, tables.inputs, input_id))
        )

    def _tokenizer(self, given: sa.Row) -> Any:
        return loading.tokenizer_of_files(
            retry.database(shared.tokenizer_files, self._database, given.tokenizer_id)
        )

    def token_ids(self, input_id: str) -> dict[str, Tensor]:
        """Lost ones are made again from the stored text and tokenizer. Dictionaries rest on them, so only the very same will do."""
        given = retry.database(shared.row, self._database, tables.inputs, input_id)
        while True:
            if file := retry.database(shared.token_ids, self._database, input_id):
                with suppress(Lost):
                    return self._files.download(file)
            made = self._files.upload("token-ids", examples.pack(self._tokenize(given)))
            if not file:
                retry.database(shared.add_token_ids, self._database, input_id, made)
            elif not self._files.is_back(file, made):
                raise Damaged(
                    "The token ids are lost, and come out otherwise here. Start a worker with the versions that made them "
                    "and run `cdtrack retry`, or raise the study's `generation` to compute afresh."
                )

    def forget_collected(self, input_id: str) -> None:
        """After `db gc` and a new enqueue, what is held here has no rows."""
        of_text = retry.database(shared.row, self._database, tables.inputs, input_id).fit_input_id
        if not all(
            retry.database(shared.token_ids, self._database, one) for one in {input_id, of_text or input_id}
        ):
            self._at_target.cache_clear()
            self._at_all.cache_clear()

    def _read(self, input_id: str) -> Input:
        given = retry.database(shared.row, self._database, tables.inputs, input_id)
        tensors = self.token_ids(input_id)
        while (check := retry.database(audits.input_check, self._database, input_id)) is None:
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            right = retry.database(token_ids.are_right, self._database, given, arrays)
            retry.database(
                audits.record_input, self._database, input_id, right, token_ids.count_repeats(arrays)
            )
        if not check.right_ids:
            raise EngineError(audits.WRONG_IDS)
        if check.leaked_test or check.leaked_calibration:
            log.warning(
                "%d test and %d calibration examples have the very token ids of an example in an earlier split.",
                check.leaked_test,
                check.leaked_calibration,
            )
        positions = tensors["train.passage"].tolist() if "train.passage" in tensors else None
        if given.reading:
            positions = [row.position for row in self._task_examples(given, "train")]
        return Input(
            input_id,
            given.kind,
            given.seed,
            examples.unpack(tensors),
            given.fit_input_id,
            positions,
            given.dtype,
        )

    def _task_examples(self, given: sa.Row, split: str) -> Sequence[Any]:
        return retry.database(shared.task_examples, self._database, given.id, split)

    def _tokenize(self, given: sa.Row) -> examples.Examples:
        if given.reading:
            return {
                split: examples.of_task(self._task_examples(given, split), given.tokens) for split in SPLITS
            }
        self._progress("tokenizing", 0, 1)
        tokenizer, made = self._tokenizer(given), {}
        for split in SPLITS:
            rows = retry.database(shared.passages, self._database, given.dataset_id, split)
            texts, documents = [row.text for row in rows], [row.document for row in rows]
            made[split] = examples.tokenize(tokenizer, texts, documents, given.kind, given.tokens, given.seed)
        return made
