"""Stored token ids: whether they are their tokenizer's, and whether examples repeat within or across splits."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import safetensors.numpy
import sqlalchemy as sa
import tokenizers

from cdtrack.db import audits, shared, stores
from cdtrack.domain.catalogue import SPLITS
from cdtrack.domain.errors import CdtrackError
from cdtrack.tracking.artifacts import Archive

Tensors = Mapping[str, np.ndarray]


def check_stored(
    database: sa.Engine,
    tokenizer_ids: Collection[str] | None,
    warn: Callable[[str], None],
    record: bool = True,
) -> set[str]:
    """Checks the inputs of these tokenizers that have no check yet. Gives all inputs whose ids are known to be wrong."""
    wrong = audits.wrong_inputs(database)
    if not (unchecked := audits.unchecked_inputs(database, tokenizer_ids)):
        return wrong
    with database.connect() as connection:
        archive = Archive(stores.history(connection))
    for given in unchecked:
        try:
            file = shared.token_ids(database, given.id)
            assert file is not None
            tensors = safetensors.numpy.load(archive.get(file))
        except CdtrackError as error:
            warn(f"Token ids that an earlier release stored cannot be checked here. {error}")
            continue
        if not (right := are_right(database, given, tensors)):
            wrong.add(given.id)
        if record:
            audits.record_input(database, given.id, right, count_repeats(tensors))
    return wrong


def count_repeats(tensors: Tensors) -> dict[str, int]:
    """Examples are the same if the model reads the same ids, whatever follows them."""
    train, calibration, test = ([ids.tobytes() for ids in _inputs(tensors, split)] for split in SPLITS)
    in_train, fitted_on = set(train), {*train, *calibration}
    return {
        "examples": len(train) + len(calibration) + len(test),
        "repeated": sum(len(split) - len(set(split)) for split in (train, calibration, test)),
        "leaked_calibration": sum(ids in in_train for ids in calibration),
        "leaked_test": sum(ids in fitted_on for ids in test),
    }


def are_right(database: sa.Engine, given: sa.Row, tensors: Tensors) -> bool:
    """0.1.0 let the default of the model's class replace the pipeline in tokenizer.json."""
    if shared.token_ids_are_as_saved(database, given.id):
        return True
    files = shared.tokenizer_files(database, given.tokenizer_id)
    if "tokenizer.json" not in files:
        return True
    tokenizer = as_saved(files)
    if given.kind == "masked":
        tokenizer.enable_truncation(given.tokens)
    for split in SPLITS:
        passages = shared.passages(database, given.dataset_id, split)
        for passage, stored in zip(passages, _with_gold(tensors, split, given.kind), strict=True):
            if tokenizer.encode(passage.text).ids[: len(stored)] != stored:
                return False
    return True


def as_saved(files: Mapping[str, bytes]) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    tokenizer.encode_special_tokens = True
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None
    declared = json.loads(files.get("tokenizer_config.json", "{}")).get("added_tokens_decoder", {})
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(**declared[place])
            for place in sorted(declared, key=int)
            if tokenizer.token_to_id(declared[place]["content"]) is None
        ]
    )
    return tokenizer


def _inputs(tensors: Tensors, split: str) -> Iterator[np.ndarray]:
    lengths = tensors[f"{split}.attention_mask"].sum(1)
    return (ids[:length] for ids, length in zip(tensors[f"{split}.input_ids"], lengths, strict=True))


def _with_gold(tensors: Tensors, split: str, kind: str) -> Iterator[list[int]]:
    for ids, target, gold in zip(
        _inputs(tensors, split), tensors[f"{split}.position"], tensors[f"{split}.gold"], strict=True
    ):
        place = target + (kind == "causal")
        yield [*ids[:place].tolist(), int(gold), *ids[place + 1 :].tolist()]
