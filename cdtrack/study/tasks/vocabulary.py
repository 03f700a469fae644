"""A model's tokenizer for reading tasks: from its own files, and from transformers for what they do not say."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from cdtrack.audit.token_ids import as_saved
from cdtrack.domain.errors import CdtrackError
from cdtrack.study.models import questions
from cdtrack.study.tasks.contrasts import Vocabulary, adds_bos

_ROLES = ("unk_token", "mask_token", "bos_token")


def load(files: Mapping[str, bytes], kind: str, bos: bool | None) -> Vocabulary:
    saved = files.get("tokenizer.json")
    named = _named(files)
    if saved is None or _lacking(_vocabulary(files, named), kind, bos):
        # Older files leave all this to the tokenizer's class.
        if found := _ask_transformers(files):
            files, named = (
                {**files, "tokenizer.json": saved or found.pop("tokenizer").encode()},
                found | named,
            )
        elif saved is None:
            raise CdtrackError(
                "its tokenizer has no tokenizer.json, which tasks need. Save it again with `save_pretrained`, "
                "or enqueue where cdtrack has its worker extra."
            )
    vocabulary = _vocabulary(files, named)
    if role := _lacking(vocabulary, kind, bos):
        fix = "Remove `bos`" if role == "bos_token" else "Set `tokenizer` to the model's own"
        raise CdtrackError(
            f"its tokenizer names no {role}. {fix}, name that token in tokenizer_config.json, "
            "or enqueue where cdtrack has its worker extra, which knows the usual ones."
        )
    return vocabulary


def _named(files: Mapping[str, bytes]) -> dict[str, str]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        settings |= json.loads(files.get(name, "{}"))
    held = {role: settings[role] for role in _ROLES if settings.get(role)}
    return {role: token["content"] if isinstance(token, dict) else token for role, token in held.items()}


def _vocabulary(files: Mapping[str, bytes], named: Mapping[str, str | None]) -> Vocabulary:
    try:
        tokenizer = as_saved(files)
    except (ValueError, TypeError) as error:
        raise CdtrackError(f"its tokenizer.json cannot be read: {error}. Save it again.") from None
    unknown, mask, bos = (
        tokenizer.token_to_id(token) if (token := named.get(role)) else None for role in _ROLES
    )
    if isinstance(tokenizer.model, tokenizers.models.Unigram):
        unknown = json.loads(files["tokenizer.json"])["model"].get("unk_id")
    elif own := tokenizer.model.unk_token:
        unknown = tokenizer.token_to_id(own)
    return Vocabulary(tokenizer, unknown, mask, bos)


def _lacking(vocabulary: Vocabulary, kind: str, bos: bool | None) -> str | None:
    if kind == "masked" and vocabulary.mask is None:
        return "mask_token"
    return "bos_token" if bos and vocabulary.bos is None and not adds_bos(vocabulary.tokenizer) else None


def _ask_transformers(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        return questions.ask(json.dumps({"about": "tokenizer", "folder": scratch}))
