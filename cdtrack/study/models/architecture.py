"""What a model's config says of its kind and size. Enqueue needs these also where torch is not installed."""

from collections.abc import Mapping
from typing import Any

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.plan import Shape
from cdtrack.study.models.snapshots import CONFIG, Snapshot

# By the ending of the model's class.
_KINDS = {
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ForMaskedLM": "masked",
    "BertForPreTraining": "masked",
}
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")


class Unmeasurable(CdtrackError):
    """A checkpoint that would load and run, and give the numbers of something else."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause  # without the checkpoint's name


def read_shape(snapshot: Snapshot, kind: str | None) -> Shape:
    config = snapshot.settings(CONFIG)
    if not isinstance(config.get("model_type"), str) and "auto_map" not in config:
        raise CdtrackError(
            f'{snapshot.label}: {CONFIG} has no model_type, by which transformers knows a model. Add one, such as "model_type": "gpt2".'
        )
    return shape_of(snapshot.label, config, kind)


def shape_of(label: str, config: Mapping[str, Any], kind: str | None) -> Shape:
    """`kind` is the study's, for a config that does not tell."""
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    model_type, kind = str(config.get("model_type")), _kind(label, config, text_config, kind)
    if config.get("quantization_config"):
        raise CdtrackError(f"{label} is quantized. Use the checkpoint that it was made from.")
    if text_config.get("enable_moe_block"):
        cause = "its blocks have experts beside their `mlp`, which is therefore only part of the feed-forward output."
        raise Unmeasurable(
            f"{label} cannot be studied: {cause} Use a model without them.", cause.capitalize()
        )
    if model_type.startswith("gemma3n"):
        raise CdtrackError(
            f"{label} cannot be studied: the blocks of a {model_type} model pass several streams at once. "
            "Use another model."
        )
    blocks = _number(text_config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    width = _number(text_config, "hidden_size", "n_embd", "n_embed", "dim", "d_model")
    if not blocks or not width:
        raise CdtrackError(f"{label}: {CONFIG} gives no number of blocks or no width. Write them into it.")
    longest = _number(text_config, "max_position_embeddings", "n_positions", "max_seq_len")
    if longest and model_type in _ROBERTAS:
        # These count positions from after the padding id.
        padding = _number(text_config, "pad_token_id")
        longest -= (1 if padding is None else padding) + 1
    heads = _number(text_config, *_HEADS)
    head_width = heads and (_number(text_config, "v_head_dim", "head_dim") or width // heads)
    return Shape(
        model_type, kind, blocks, width, longest, _rough_sizes(text_config, width), heads, head_width
    )


def _kind(label: str, config: Mapping[str, Any], text_config: Mapping[str, Any], given: str | None) -> str:
    classes = config.get("architectures") or []
    of_class = next((kind for name in classes for end, kind in _KINDS.items() if name.endswith(end)), None)
    if text_config is not config and any(name.endswith("ForConditionalGeneration") for name in classes):
        of_class = "causal"
    if (
        config.get("is_encoder_decoder")
        or text_config.get("is_encoder_decoder")
        or (classes and not of_class)
    ):
        raise CdtrackError(
            f"{label} is a {', '.join(classes) or config.get('model_type')}, which has no causal or masked "
            "language-model head. Use a checkpoint that was saved with one."
        )
    if of_class and given and of_class != given:
        raise CdtrackError(f"{label} is a {of_class} model ({classes[0]}), not a {given} one. Remove `kind`.")
    if not (kind := given or of_class):
        raise CdtrackError(f"{label} does not say whether it is causal or masked. Set `kind`.")
    return kind


def _rough_sizes(config: Mapping[str, Any], width: int) -> tuple[int, int, int]:
    """`Shape.weights`. They serve only to estimate time and memory."""
    heads = _number(config, *_HEADS) or 1
    head_width = _number(config, "head_dim") or width // heads
    attention = 2 * width * head_width * (heads + (_number(config, "num_key_value_heads") or heads))
    inner = _number(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "hidden_dim")
    is_gated = config.get("hidden_act") == "silu" or "hidden_activation" in config
    mlp = (3 if is_gated else 2) * width * (inner or 4 * width)
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts") or 1
    active = min(experts, _number(config, "num_experts_per_tok") or 1)
    return _number(config, "vocab_size") or 50_000, attention + experts * mlp, attention + active * mlp


def _number(config: Mapping[str, Any], *spellings: str) -> int | None:
    return next((config[name] for name in spellings if isinstance(config.get(name), int)), None)
