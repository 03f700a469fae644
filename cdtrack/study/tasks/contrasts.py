"""A task's rows as token ids: the input, and the two tokens whose logits are compared. No row is cut or guessed at."""

from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers

from cdtrack.domain.tasks import Example, Reading, Row


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, and the ids of the special tokens that it has."""

    tokenizer: tokenizers.Tokenizer
    unknown: int | None
    mask: int | None
    bos: int | None


@dataclass(frozen=True)
class _Tokens:
    leading: list[int]  # added by the tokenizer
    ids: list[int]  # of the text
    spans: list[tuple[int, int]]
    trailing: list[int]


def read(rows: Sequence[Row], vocabulary: Vocabulary, kind: str, bos: bool | None, longest: int) -> Reading:
    def tokens(row: Row, middle: str) -> _Tokens:
        return _tokens(vocabulary, row.prompt + middle + row.suffix * (kind == "masked"), bos)

    def example(row: Row) -> Example:
        if row.left_out:
            return Example(row.left_out)
        if not row.answer or row.foil == "":
            return Example("no_contrast")
        made = _example(
            row, tokens(row, row.answer), tokens(row, row.foil) if row.foil else None, vocabulary, kind
        )
        return Example("too_long") if len(made.input_ids) > longest else made

    return Reading({row: example(row) for row in rows})


def adds_bos(tokenizer: tokenizers.Tokenizer) -> bool:
    return tokenizer.encode("a").sequence_ids[:1] == [None]


def _tokens(vocabulary: Vocabulary, text: str, bos: bool | None) -> _Tokens:
    encoded = vocabulary.tokenizer.encode(text)
    own = [place for place, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
    start, stop = (own[0], own[-1] + 1) if own else (0, 0)
    ids = encoded.ids
    leading = [] if bos is False else ids[:start]
    if bos and not leading and vocabulary.bos is not None:
        leading = [vocabulary.bos]
    return _Tokens(leading, ids[start:stop], encoded.offsets[start:stop], ids[stop:])


def _example(row: Row, ours: _Tokens, theirs: _Tokens | None, vocabulary: Vocabulary, kind: str) -> Example:
    stop = len(row.prompt + row.answer)
    start = stop - len(row.answer.strip() or row.answer)
    covering = [place for place, span in enumerate(ours.spans) if span[1] > start and span[0] < stop]
    if theirs is None:
        place = next(iter(covering), None)
    else:
        pairs = enumerate(zip(ours.ids, theirs.ids, strict=False))
        place = next((place for place, (one, other) in pairs if one != other), None)

    end = None if kind == "masked" or place is None else place + 1
    if vocabulary.unknown in ours.ids[:end] + (theirs.ids[:end] if theirs else []):
        return Example("unknown_token")
    if place is None:
        return Example("no_contrast")
    if kind == "masked":
        if not (len(covering) == 1 if theirs is None else ours.ids[place + 1 :] == theirs.ids[place + 1 :]):
            return Example("several_tokens")
        assert vocabulary.mask is not None
        ids, target = [*ours.ids[:place], vocabulary.mask, *ours.ids[place + 1 :], *ours.trailing], place
    elif place == 0:
        return Example("no_prompt")
    else:
        ids, target = ours.ids[:place], place - 1
    is_whole = covering == [place] and not row.text[ours.spans[place][0] : start].strip()
    return Example(
        None,
        (*ours.leading, *ids),
        len(ours.leading) + target,
        ours.ids[place],
        theirs.ids[place] if theirs else None,
        *ours.spans[target],
        is_whole,
    )
