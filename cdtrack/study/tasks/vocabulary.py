"""A model's tokenizer for reading tasks: from its own files, and from transformers for what they do not say."""

import json
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from cachetools import LRUCache, cached

from cdtrack.domain import json_files
from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.plan import Tokenizer
from cdtrack.study.models import questions
from cdtrack.study.tasks.tokens import Vocabulary

_ROLES = ("mask_token", "bos_token", "eos_token")
# By the tokenizer's id, and what was asked for. A suite has many tasks, and loading takes a tenth of a second.
_loaded: LRUCache[tuple[object, ...], Vocabulary] = LRUCache(4)


@cached(_loaded, key=lambda tokenizer, *wanted: (tokenizer.id, *wanted), lock=threading.Lock())
def load(tokenizer: Tokenizer, kind: str, bos: bool | None, wants_bos: bool = False) -> Vocabulary:
    """With `wants_bos`, a BOS token is looked for, and it is no error if there is none."""
    files = tokenizer.files
    saved, special = files.get("tokenizer.json"), _special_tokens(files)
    if saved is None or _missing_role(_vocabulary(files, special), kind, bos or wants_bos):
        # Older tokenizers, such as BERT's and GPT-2's, name their special tokens only in transformers' code.
        if answer := ask_transformers(files, "tokenizer"):
            files = {**files, "tokenizer.json": saved or answer.pop("tokenizer").encode()}
            special = answer | special
        elif saved is None:
            raise CdtrackError(
                "its tokenizer has no tokenizer.json, which tasks need. Save it again with `save_pretrained`, "
                "or enqueue where cdtrack has its worker extra."
            )
    vocabulary = _vocabulary(files, special)
    # Where transformers cannot be asked, a BOS that the files do not name may well exist.
    if role := _missing_role(vocabulary, kind, bos or (wants_bos and not questions.can_ask())):
        fix = "Set `bos = false`" if role == "bos_token" else "Set `tokenizer` to the model's own"
        raise CdtrackError(
            f"its tokenizer names no {role}. {fix}, name that token in tokenizer_config.json, "
            "or enqueue where cdtrack has its worker extra, which knows the usual ones."
        )
    return vocabulary


def as_saved(files: Mapping[str, bytes]) -> tokenizers.Tokenizer:
    """The tokenizer of tokenizer.json itself, whatever the model's class would put in its place."""
    tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    tokenizer.encode_special_tokens = True
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer.model.dropout = None
    declared = _settings(files, "tokenizer_config.json").get("added_tokens_decoder", {})
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(**declared[token_id])
            for token_id in sorted(declared, key=int)
            if tokenizer.token_to_id(declared[token_id]["content"]) is None
        ]
    )
    return tokenizer


def _settings(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return json_files.parse_object(files.get(name, b"{}"))
    except ValueError as error:
        raise CdtrackError(f"its {name} cannot be read: {error}. Save it again.") from None


def _special_tokens(files: Mapping[str, bytes]) -> dict[str, str]:
    """The text of each special token that the files name, by its role."""
    settings = _settings(files, "special_tokens_map.json") | _settings(files, "tokenizer_config.json")
    tokens = {role: settings[role] for role in _ROLES if settings.get(role)}
    return {role: token["content"] if isinstance(token, dict) else token for role, token in tokens.items()}


def _vocabulary(files: Mapping[str, bytes], special: Mapping[str, str | None]) -> Vocabulary:
    try:
        tokenizer = as_saved(files)
    except (ValueError, TypeError) as error:
        raise CdtrackError(f"its tokenizer.json cannot be read: {error}. Save it again.") from None
    tokenizer.encode_special_tokens = False
    mask, bos, eos = (
        tokenizer.token_to_id(token) if (token := special.get(role)) else None for role in _ROLES
    )
    # The token that it really gives for unknown text. GPT-2's and Pythia's have none, though their settings name BOS.
    if isinstance(tokenizer.model, tokenizers.models.Unigram):
        unknown = json.loads(files["tokenizer.json"])["model"].get("unk_id")
    else:
        unknown = tokenizer.token_to_id(tokenizer.model.unk_token) if tokenizer.model.unk_token else None
    return Vocabulary(tokenizer, unknown, mask, bos, eos)


def _missing_role(vocabulary: Vocabulary, kind: str, bos: bool | None) -> str | None:
    """The role of a special token that the task needs and the vocabulary lacks."""
    if kind == "masked" and vocabulary.mask is None:
        return "mask_token"
    has_first_token = vocabulary.first is not None or vocabulary.adds_bos
    return "bos_token" if bos and not has_first_token else None


def ask_transformers(files: Mapping[str, bytes], about: str, **given: Any) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        return questions.ask(json.dumps({"about": about, "folder": scratch, **given}))
