"""A corpus that was saved as token ids, as text again."""

from functools import lru_cache
from itertools import groupby
from pathlib import Path

import tokenizers

from cdtrack.domain.errors import CdtrackError, first_line
from cdtrack.study import hub

_FILE = "tokenizer.json"


def decode(ids: list[int], name: str, place: object) -> str:
    """Special tokens, such as those between packed documents, become blank lines."""
    tokenizer, special, size = _load(name)
    if not 0 <= min(ids) <= max(ids) < size:
        # Decoding would drop it without a word.
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise CdtrackError(
            f"{place} has the id {wrong}, but {name} has {size:,} tokens. Check `tokenizer` and `column`."
        )
    runs = (list(run) for is_special, run in groupby(ids, special.__contains__) if not is_special)
    return "\n\n".join(map(tokenizer.decode, runs))


@lru_cache(4)
def _load(name: str) -> tuple[tokenizers.Tokenizer, set[int], int]:
    if (path := Path(name)).is_absolute():
        file = path if path.is_file() else path / _FILE
    else:
        with hub.hub_errors(f"The {_FILE} of {name}"):
            file = hub.download(name, "main", _FILE)
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CdtrackError(
            f"Cannot read {file}: {first_line(error)}. Set the source's `tokenizer` to a folder that has a {_FILE}."
        ) from None
    special = {number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    return tokenizer, special, max(tokenizer.get_vocab().values()) + 1
