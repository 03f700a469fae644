"""Merging a LoRA adapter into its base, so that the rest of the engine sees a plain model.

peft is imported only when there is an adapter, since that takes seconds.
"""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cdtrack_runner.engine.errors import EngineError

# peft's names for the adapter that it is given, and for the model that it wraps.
_NAME, _WRAPPED = "default", "base_model.model."
_PROBE_TOKENS = 8
# The largest change that merging may make to a logit, as a share of the largest logit. It allows for float32's
# rounding.
_TOLERANCE = 1e-3


def merge_saved(base: Any, folder: Path) -> Any:
    import peft

    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        # Some families' modules were renamed after their checkpoints and adapters were published.
        renamed = getattr(base, "_checkpoint_conversion_mapping", None) or None
        weights = peft.load_peft_weights(str(folder), device="cpu", key_mapping=renamed)
    except Exception as error:
        raise EngineError(f"peft cannot read the adapter: {_first_line(error)}") from error
    return merge(base, config, weights)


def merge(base: Any, config: Any, weights: Mapping[str, Tensor]) -> Any:
    """`base` is in float32 on the CPU, and is changed. The result is checked against the unmerged adapter."""
    import peft

    config = copy.deepcopy(config)
    # With this set, peft would import whichever module the config names.
    config.megatron_config = None
    weights = {_WRAPPED + name.removeprefix(_WRAPPED): weight for name, weight in weights.items()}
    _resize_vocabulary(base, weights)
    # Seeded, since PiSSA's initialisation changes the base by a randomised SVD.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        try:
            adapted = peft.PeftModel(base, config, _NAME).eval()
            _require_all_loaded(adapted, peft.set_peft_model_state_dict(adapted, weights, _NAME))
            probe = torch.randint(len(base.get_input_embeddings().weight), (1, _PROBE_TOKENS))
            unmerged = adapted(input_ids=probe).logits
            _untie_adapted_weights(adapted)
            merged = adapted.merge_and_unload()
        except (ValueError, KeyError, RuntimeError, ImportError) as error:
            raise EngineError(
                f"peft cannot merge the adapter into its base: {_first_line(error)}. Check the model's `base`."
            ) from error
        difference = (merged(input_ids=probe).logits - unmerged).abs().max()
    if difference > _TOLERANCE * unmerged.abs().max():
        raise EngineError(
            f"Merging this adapter changes the model's logits by up to {difference:.2g}, so cdtrack cannot study it."
        )
    return merged


def _resize_vocabulary(base: Any, weights: Mapping[str, Tensor]) -> None:
    """Grows the base's vocabulary if the fine-tuning added tokens. peft then saves the whole embedding and head."""
    paths = {module: path for path, module in base.named_modules()}
    plain = {name.replace(".base_layer.", "."): weight for name, weight in weights.items()}
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    saved_embedding, saved_head = (
        plain.get(f"{_WRAPPED}{paths.get(module)}.weight") for module in (embedding, head)
    )
    if saved_embedding is None or len(saved_embedding) == len(embedding.weight):
        return
    if saved_head is None and head.weight is not embedding.weight:
        raise EngineError(
            "The adapter has tokens that its base lacks, and no head for them. Save the merged model instead."
        )
    base.resize_token_embeddings(len(saved_embedding), mean_resizing=False)


def _require_all_loaded(adapted: Any, outcome: Any) -> None:
    """Raises for a surplus tensor, which peft would drop, or an absent one, which would keep its initial values."""
    # `named_parameters` lists a tied tensor only under its first name, which is the one that is saved.
    parameters = dict(adapted.named_parameters())
    absent = [name for name in outcome.missing_keys if _NAME in name.split(".") and name in parameters]
    if outcome.unexpected_keys:
        raise EngineError(
            f"The adapter has tensors that its base has no place for, such as {outcome.unexpected_keys[0]}. "
            "Check the model's `base`."
        )
    if absent:
        raise EngineError(
            f"The adapter lacks tensors that its config calls for, such as {absent[0]}. Check the model's `base`."
        )


def _untie_adapted_weights(adapted: Any) -> None:
    """Gives an adapted embedding or head a matrix of its own.

    If the two shared one, merging into either would change both.
    """
    tied = [adapted.get_input_embeddings(), adapted.get_output_embeddings()]
    for layer in (module.get_base_layer() for module in tied if hasattr(module, "lora_A")):
        layer.weight = nn.Parameter(layer.weight.detach().clone())


def _first_line(error: Exception) -> str:
    # torch puts what is wrong with a state dict on the line after its heading.
    return " ".join(line.strip() for line in str(error).strip().splitlines()[:2]).rstrip(".")
