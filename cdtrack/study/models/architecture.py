"""What a snapshot's small files say of the model, read without transformers or torch."""

import hashlib
import json
import re
import zipfile
from functools import lru_cache
from typing import Any

from safetensors import SafetensorError, safe_open

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.identity import digest
from cdtrack.domain.plan import Shape, Tokenizer
from cdtrack.study.models.snapshots import Incomplete, Snapshot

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
    "BertForPreTraining": "masked",
}
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
# Their heads have weights of their own, even when the last matrix is the embedding's.
_DEEP_HEADS = ("albert", "bert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", *_ROBERTAS)
# Generous, since the worker has the last word on what passes here.
_HEAD = re.compile(
    r"head|lm_|embed_out|predictions|vocab_|ff_out|^((_orig_mod|module|model)\.)*(output|decoder)[._]"
)


class Unmeasurable(CdtrackError):
    """A checkpoint that would load and run, and give the numbers of something else."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # without the checkpoint's name


def weight_formats(snapshot: Snapshot) -> dict[str, str]:
    """Each format that it holds, the preferred one first, with the file that holds or lists its tensors."""
    formats: dict[str, str] = {}
    for name in _WEIGHTS:
        if name in snapshot.sizes:
            formats.setdefault(name.split(".")[1], name)
    return formats


def weight_files(snapshot: Snapshot, chosen: str | None = None) -> list[str]:
    """All that the worker will load: the config, then the weights or their index and its shards."""
    formats = weight_formats(snapshot)
    if chosen and formats and chosen not in formats:
        raise Incomplete(
            f"{snapshot.label} has no {chosen} weights, only {min(formats)}. Change or remove `weights`."
        )
    first = formats.get(chosen or "") or next(iter(formats.values()), None)
    if first is None and "adapter_config.json" in snapshot.sizes:
        raise CdtrackError(
            f"{snapshot.label} is only an adapter. Merge it into its base model, and save that."
        )
    if first is None and {"zero_to_fp32.py", "latest"} & snapshot.sizes.keys():
        # DeepSpeed writes these before any gathered weights, and Trainer its state after them.
        raise (CdtrackError if "trainer_state.json" in snapshot.sizes else Incomplete)(
            f"{snapshot.label} holds only DeepSpeed's shards. Convert them with its zero_to_fp32.py, and save the model "
            "with `save_pretrained`; or train with stage3_gather_16bit_weights_on_model_save."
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
    if snapshot.commit is None and "auto_map" in _json(snapshot, CONFIG):
        # A model's own code decides its results too. On the hub, the commit covers it.
        names += sorted(name for name in snapshot.sizes if name.endswith(".py"))
    return names


def shape(snapshot: Snapshot, weights: str, kind: str | None) -> Shape:
    """`weights` is the file that holds or lists the tensors."""
    config = _json(snapshot, CONFIG)
    if not isinstance(config.get("model_type"), str) and "auto_map" not in config:
        raise CdtrackError(
            f'{snapshot.label}: {CONFIG} has no model_type, by which transformers knows a model. Add one, such as "model_type": "gpt2".'
        )
    found = shape_of(snapshot.label, config, kind)
    if found.model_type in _DEEP_HEADS or config.get("tie_word_embeddings") is False:
        _require_head(snapshot, weights)
    return found


def shape_of(label: str, config: dict[str, Any], kind: str | None) -> Shape:
    is_multimodal = isinstance(config.get("text_config"), dict)
    text = config["text_config"] if is_multimodal else config

    def number(*names: str) -> int | None:
        return next((text[name] for name in names if isinstance(text.get(name), int)), None)

    model_type, classes = str(config.get("model_type")), config.get("architectures") or []
    found = next((k for name in classes for ending, k in _KINDS.items() if name.endswith(ending)), None)
    if is_multimodal and any(name.endswith("ForConditionalGeneration") for name in classes):
        found = "causal"
    if config.get("is_encoder_decoder") or text.get("is_encoder_decoder") or (classes and not found):
        raise CdtrackError(
            f"{label} is a {', '.join(classes) or model_type}, which has no causal or masked "
            "language-model head. Use a checkpoint that was saved with one."
        )
    if config.get("quantization_config"):
        raise CdtrackError(f"{label} is quantized. Use the checkpoint that it was made from.")
    if text.get("enable_moe_block"):
        cause = "its blocks have experts beside their `mlp`, which is therefore only part of the feed-forward output."
        raise Unmeasurable(
            f"{label} cannot be studied: {cause} Use a model without them.", cause.capitalize()
        )
    if model_type.startswith("gemma3n"):
        raise CdtrackError(
            f"{label} cannot be studied: the blocks of a {model_type} model pass several streams at once. "
            "Use another model."
        )
    if found and kind and found != kind:
        raise CdtrackError(f"{label} is a {found} model ({classes[0]}), not a {kind} one. Remove `kind`.")
    if not (kind := kind or found):
        raise CdtrackError(f"{label} does not say whether it is causal or masked. Set `kind`.")
    blocks = number("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    width = number("hidden_size", "n_embd", "n_embed", "dim", "d_model")
    if not blocks or not width:
        raise CdtrackError(f"{label}: {CONFIG} gives no number of blocks or no width. Write them into it.")
    longest = number("max_position_embeddings", "n_positions", "max_seq_len")
    if longest and model_type in _ROBERTAS:
        # These count positions from after the padding id.
        padding = number("pad_token_id")
        longest -= (1 if padding is None else padding) + 1

    heads = number("num_attention_heads", "n_head", "n_heads") or 1
    attention = (
        2
        * width
        * (number("head_dim") or width // heads)
        * (heads + (number("num_key_value_heads") or heads))
    )
    inner = (
        number("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim") or 4 * width
    )
    is_gated = text.get("hidden_act") == "silu" or "hidden_activation" in text
    mlp, experts = (
        (2 + is_gated) * width * inner,
        number("num_local_experts", "num_experts", "n_routed_experts") or 1,
    )
    active = min(experts, number("num_experts_per_tok") or 1)
    weights = number("vocab_size") or 50_000, attention + experts * mlp, attention + active * mlp
    return Shape(model_type, kind, blocks, width, longest, weights)


def _require_head(snapshot: Snapshot, weights: str) -> None:
    if weights.endswith(".bin"):
        return  # Only torch can read it.
    is_index = weights.endswith(".json")
    names = _json(snapshot, weights).get("weight_map") if is_index else snapshot.tensor_shapes(weights)
    if names and not any(map(_HEAD.search, names)):
        raise CdtrackError(
            f"{snapshot.label}: {weights} has no weights of a language-model head. "
            "Use a checkpoint that was saved with one."
        )


def tokenizer(snapshot: Snapshot, model_type: str | None = None) -> Tokenizer | None:
    """transformers would make an empty tokenizer from a folder that has none, without a word.

    The model's type picks the tokenizer's class. If it is not given, the snapshot's own config tells.
    """
    if not any(name in snapshot.sizes for name in _VOCABULARIES):
        return None
    files = {name: snapshot.file(name).read_bytes() for name in _TOKENIZER_FILES if name in snapshot.sizes}
    # The rest of the config would only tell equal tokenizers apart.
    config = _json(snapshot, CONFIG) if CONFIG in snapshot.sizes else {}
    hints = {"model_type": model_type or config.get("model_type")}
    if config.get("tokenizer_class"):
        hints["tokenizer_class"] = config["tokenizer_class"]
    if hints["model_type"]:
        files[CONFIG] = json.dumps(hints).encode()
    return _shared_tokenizer(tuple(files.items()))


@lru_cache(4)
def _shared_tokenizer(files: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    """A thousand checkpoints hold one copy."""
    return Tokenizer(
        digest(files={name: hashlib.sha256(data).hexdigest() for name, data in files}), dict(files)
    )


def _json(snapshot: Snapshot, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(snapshot.file(name).read_bytes()))
    except (ValueError, TypeError):
        raise Incomplete(
            f"{snapshot.label}: {name} is not valid JSON. Wait until it is written, or copy it again."
        ) from None


def _is_whole(snapshot: Snapshot, name: str) -> bool:
    if snapshot.commit or name.endswith(".json"):
        return snapshot.sizes[name] != 0
    path = snapshot.file(name)
    if name.endswith(".bin"):
        # An archive's directory is at its end. Before version 1.6, torch wrote a bare pickle.
        with path.open("rb") as stream:
            return stream.read(1) == b"\x80" or zipfile.is_zipfile(stream)
    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        return False
