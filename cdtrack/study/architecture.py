"""What a snapshot's small files say of the model, read without transformers or torch."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, safe_open

from cdtrack.errors import CdtrackError
from cdtrack.study.identity import digest
from cdtrack.study.snapshots import Snapshot

CONFIG = "config.json"
# In the order in which transformers prefers them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_KINDS = {
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
}


class Incomplete(CdtrackError):
    """A checkpoint that may still be being written."""


@dataclass(frozen=True)
class Shape:
    model_type: str
    kind: str
    blocks: int
    width: int
    longest_input: int | None


@dataclass(frozen=True)
class Tokenizer:
    id: str
    files: dict[str, bytes]


def weight_files(snapshot: Snapshot) -> list[str]:
    """All that the worker will load: the config and the weights."""
    first = next((name for name in _WEIGHTS if name in snapshot.sizes), None)
    if first is None and "adapter_config.json" in snapshot.sizes:
        raise CdtrackError(
            f"{snapshot.label} is only an adapter. Merge it into its base model, and save that."
        )
    if first is None or CONFIG not in snapshot.sizes:
        missing = CONFIG if first else "weights (model.safetensors or pytorch_model.bin)"
        raise Incomplete(f"{snapshot.label} has no {missing}. Use a checkpoint that `save_pretrained` wrote.")
    names = [CONFIG, first]
    if first.endswith(".json"):
        names += sorted(set(_json(snapshot, first).get("weight_map", {}).values()))
    for name in names:
        if name not in snapshot.sizes or "/" in name or not _is_whole(snapshot, name):
            raise Incomplete(
                f"{snapshot.label}: {name} is missing or cut short. Wait until it is written, or copy it again."
            )
    return names


def shape(snapshot: Snapshot, kind: str | None) -> Shape:
    config = _json(snapshot, CONFIG)

    def number(*names: str) -> int | None:
        return next((config[name] for name in names if isinstance(config.get(name), int)), None)

    classes = config.get("architectures") or []
    found = next((k for name in classes for ending, k in _KINDS.items() if name.endswith(ending)), None)
    if config.get("is_encoder_decoder") or (classes and not found):
        raise CdtrackError(
            f"{snapshot.label} is a {', '.join(classes) or config.get('model_type')}, which has no causal or masked "
            "language-model head. Use a checkpoint that was saved with one."
        )
    if found and kind and found != kind and not classes[0].endswith(("ForPreTraining", "WithLMHeadModel")):
        raise CdtrackError(
            f"{snapshot.label} is a {found} model ({classes[0]}), not a {kind} one. Remove `kind`."
        )
    if not (kind := kind or found):
        raise CdtrackError(f"{snapshot.label} does not say whether it is causal or masked. Set `kind`.")
    blocks = number("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    width = number("hidden_size", "n_embd", "dim", "d_model")
    if not blocks or not width:
        raise CdtrackError(
            f"{snapshot.label}: {CONFIG} gives no number of blocks or no width. Use a text-only model."
        )
    longest = number("max_position_embeddings", "n_positions")
    model_type = str(config.get("model_type"))
    if longest and model_type in ("roberta", "xlm-roberta", "camembert"):
        # These count positions from after the padding id.
        longest -= (number("pad_token_id") or 1) + 1
    return Shape(model_type, kind, blocks, width, longest)


def tokenizer(snapshot: Snapshot) -> Tokenizer | None:
    """transformers would make an empty tokenizer from a folder that has none, without a word."""
    if not any(name in snapshot.sizes for name in _VOCABULARIES):
        return None
    files = {name: snapshot.file(name).read_bytes() for name in _TOKENIZER_FILES if name in snapshot.sizes}
    if CONFIG in snapshot.sizes:
        # It picks the tokenizer's class. The rest of the config would only tell equal tokenizers apart.
        files[CONFIG] = json.dumps({"model_type": _json(snapshot, CONFIG).get("model_type")}).encode()
    return Tokenizer(
        digest(files={name: hashlib.sha256(data).hexdigest() for name, data in files.items()}), files
    )


def _json(snapshot: Snapshot, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(snapshot.file(name).read_bytes()))
    except (ValueError, TypeError):
        raise Incomplete(
            f"{snapshot.label}: {name} is not valid JSON. Wait until it is written, or copy it again."
        ) from None


def _is_whole(snapshot: Snapshot, name: str) -> bool:
    if snapshot.commit or not name.endswith(".safetensors"):
        return snapshot.sizes[name] != 0
    try:
        with safe_open(snapshot.file(name), "numpy"):
            return True
    except SafetensorError:
        return False
