"""A task's text as token ids."""

from dataclasses import dataclass

import tokenizers


@dataclass(frozen=True)
class Tokenized:
    leading: list[int]  # special tokens before the text, such as BOS
    ids: list[int]  # the text's own tokens
    spans: list[tuple[int, int]]  # the characters that each of those covers
    trailing: list[int]  # special tokens after the text


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, and the ids of the special tokens that it has. Text that spells one of those is that token."""

    tokenizer: tokenizers.Tokenizer
    unknown: int | None
    mask: int | None
    bos: int | None
    eos: int | None

    @property
    def adds_bos(self) -> bool:
        return self.tokenizer.encode("a").sequence_ids[:1] == [None]

    @property
    def first(self) -> int | None:
        """The token that begins a text, if one must and the tokenizer adds none."""
        return self.eos if self.bos is None else self.bos

    def tokenize(self, text: str, bos: bool | None) -> Tokenized:
        """With `bos` None, the tokenizer's habit decides."""
        encoded = self.tokenizer.encode(text)
        own = [position for position, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
        start, stop = (own[0], own[-1] + 1) if own else (0, 0)
        ids = encoded.ids
        leading = [] if bos is False else ids[:start]
        if bos and not leading and self.first is not None:
            leading = [self.first]
        if leading and ids[start : start + len(leading)] == leading:
            leading = []  # The text spells it already.
        return Tokenized(leading, ids[start:stop], encoded.offsets[start:stop], ids[stop:])

    def text_of(self, token: int) -> str:
        # Decoded after another token, since some decoders drop the space before a text's first word.
        once, twice = (self.tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        return str(self.tokenizer.id_to_token(token)) if "\ufffd" in twice else twice.removeprefix(once)
