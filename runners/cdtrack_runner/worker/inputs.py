"""The pipeline's `InputStore` for a worker: text and tokenizers in PostgreSQL, and token ids in MLflow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields

import sqlalchemy as sa
from torch import Tensor

from cdtrack.db import retractions, shared, tables
from cdtrack.domain.plan import Input
from cdtrack.tracking.errors import Damaged, Lost
from cdtrack_runner.engine import examples
from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.examples import Examples
from cdtrack_runner.worker.files import Files, serialised

_ROWS_IN_A_PAGE = 1024


class DatabaseInputs:
    def __init__(self, database: sa.Engine, files: Files) -> None:
        self._database, self._files = database, files

    def definition(self, input_id: str) -> Input:
        row = shared.row(self._database, tables.inputs, input_id)
        return Input(**{column.name: getattr(row, column.name) for column in fields(Input)})

    def tokenizer_files(self, tokenizer_id: str) -> dict[str, bytes]:
        return shared.tokenizer_files(self._database, tokenizer_id)

    def passages(self, dataset_id: str, split: str) -> Sequence[sa.Row]:
        return shared.passages(self._database, dataset_id, split)

    def task_examples(self, input_id: str, split: str) -> Sequence[sa.Row]:
        return shared.task_examples(self._database, input_id, split)

    def task_pages(self, input_id: str) -> Iterator[Sequence[sa.Row]]:
        split, position = "", 0
        while rows := shared.task_examples_after(self._database, input_id, split, position, _ROWS_IN_A_PAGE):
            yield rows
            split, position = rows[-1].split, rows[-1].position

    def token_ids(self, input_id: str, tokenize: Callable[[], Examples]) -> Examples:
        splits = examples.unpack(self._download_or_make(input_id, tokenize))
        ids = {split: batch.inputs() for split, batch in splits.items()}
        if problem := retractions.check_input(self._database, input_id, ids):
            raise EngineError(problem)
        return splits

    def _download_or_make(self, input_id: str, tokenize: Callable[[], Examples]) -> dict[str, Tensor]:
        """The stored token ids. If there are none, or their file is lost, they are made and stored first.

        Stored dictionaries were fitted on the lost ids, so the new ones must be exactly the same. Otherwise this
        raises.
        """
        while True:
            if file := shared.token_ids(self._database, input_id):
                with suppress(Lost):
                    return self._files.download(file)
            splits = tokenize()
            # Leaked examples are dropped, unless the lost file had them too. Earlier releases kept them, and the
            # file must come back byte for byte.
            if not (file and file.holds(serialised(examples.pack(splits)))):
                splits = examples.held_out(splits)
            uploaded = self._files.upload("token-ids", examples.pack(splits))
            if not file:
                shared.add_token_ids(self._database, input_id, uploaded)
            elif not self._files.recover(file, uploaded):
                raise Damaged(
                    "The token ids are lost, and come out otherwise here. Start a worker with the versions that made them "
                    "and run `cdtrack retry`, or raise the study's `generation` to compute afresh."
                )
