"""Comparing the tensors in a checkpoint's files with those of the model that its config describes."""

import math
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.models.auto import modeling_auto

AUTO_CLASSES = {"causal": "AutoModelForCausalLM", "masked": "AutoModelForMaskedLM"}
# Passed to every loader, since a config may name kernels that transformers would download and run.
NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}

# Strips the prefixes that torch.compile and DistributedDataParallel put before the names in a state dict.
UNWRAPPED = {"key_mapping": {r"^(?:_orig_mod\.|module\.)+": ""}}

# Surplus tensors with these names are ignored, since no language model's logits depend on them.
_HARMLESS = re.compile(
    # Buffers that the model computes for itself.
    r"(^|\.)(inv_freq|cos_cached|sin_cached|position_ids|token_type_ids|masked_bias|causal_mask|_extra_state)$"
    r"|(^|\.)(attn|attention)\.bias$"
    # What belongs to no module, such as a count of steps.
    r"|^[^.]*$"
    # Heads for other objectives.
    r"|(^|\.)(pooler|seq_relationship|sop_classifier|mtp)\.|^(v_head|value_head|score|classifier|multiple_choice_head)\."
)
_MOST_NAMED = 4
_HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Mismatch:
    """What is wrong with a checkpoint's tensors.

    Each field continues the sentence "The checkpoint ...", or is empty.
    """

    absent: str
    surplus: str


def auto_class(model_type: str | None, kind: str) -> Any:
    """Some multimodal models are causal language models only under another name."""
    names = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    if kind == "causal" and model_type not in names[0] and model_type in names[1]:
        return transformers.AutoModelForImageTextToText
    return getattr(transformers, AUTO_CLASSES[kind])


def without_weights(config: dict[str, Any], kind: str) -> Any:
    described = transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        return auto_class(described.model_type, kind).from_config(
            described, trust_remote_code=False, **NO_KERNELS
        )


def mismatch(loading_info: Mapping[str, Any], model_type: str, kind: str) -> Mismatch:
    """Reads transformers' report of a load.

    Left alone, it fills absent weights with random numbers and drops surplus ones.
    """
    absent = sorted(loading_info["missing_keys"])
    surplus = sorted(name for name in loading_info["unexpected_keys"] if not _HARMLESS.search(name))
    # A tensor that every block has is named once, for the first block.
    kinds = list({re.sub(r"\.\d+\.", ".", name): name for name in reversed(surplus)}.values())
    named = ", ".join(sorted(kinds)[:_MOST_NAMED]) + ", ..." * (len(surplus) > min(len(kinds), _MOST_NAMED))
    return Mismatch(
        f"lacks {len(absent)} of a {kind} language model's weights, such as {absent[0]}. "
        "Use one that was saved with its language-model head, and check its config.json."
        if absent
        else _of_other_shape(loading_info["mismatched_keys"]),
        f"holds tensors that a {model_type} model does not have ({named}), and without them it is another model. "
        "Correct its config.json, starting with model_type, or remove them if it never used them."
        if surplus
        else "",
    )


def _of_other_shape(mismatched: Collection[tuple[str, Sequence[int], Sequence[int]]]) -> str:
    if not mismatched:
        return ""
    name, saved, described = min(mismatched)
    if 0 in saved:
        return (
            f"has {len(mismatched)} empty tensors, such as {name}, as DeepSpeed's ZeRO stage 3 leaves them. Convert it with its "
            "zero_to_fp32.py, or train with stage3_gather_16bit_weights_on_model_save."
        )
    return (
        f"has {name} in the shape {tuple(saved)}, where its config.json calls for {tuple(described)}. "
        "Correct the config; after tokens were added, that is its vocab_size."
    )


def dry_load(
    config: dict[str, Any], kind: str, shapes: Mapping[str, Sequence[int]], pickles: Sequence[str]
) -> Mismatch:
    """Finds a mismatch without reading any weights, by loading on the meta device.

    The tensors are those in `shapes`, and those in the files `pickles`.
    """
    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    for file in pickles:
        loaded = torch.load(file, map_location="meta", weights_only=True)
        state |= {name: value for name, value in loaded.items() if torch.is_tensor(value)}
    empty = without_weights(config, kind)
    _, info = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict=state,
        device_map={"": "meta"},
        dtype=torch.float32,
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **NO_KERNELS,
        **UNWRAPPED,
    )
    return mismatch(info, config["model_type"], kind)


def first_difference(safetensors: Sequence[str], pickles: Sequence[str]) -> str | None:
    """The name of a tensor that the two sets of files hold with other values, beyond a change of precision."""
    pickled: dict[str, torch.Tensor] = {}
    for path in pickles:
        pickled |= torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    for path in safetensors:
        with safe_open(path, "pt") as file:
            for name in sorted(pickled.keys() & set(file.keys())):
                pair = file.get_tensor(name), pickled[name]
                coarser = min(pair, key=torch.Tensor.element_size).dtype
                if not torch.equal(*(tensor.to(coarser).nan_to_num() for tensor in pair)):
                    return name
    return None


def saved_numbers(path: Path) -> Counter[torch.dtype]:
    """How many floating-point numbers a file has of each type. Any type but float16 and bfloat16 counts as float32."""
    counts: Counter[torch.dtype] = Counter()
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            for part in map(file.get_slice, file.keys()):
                if "F" in part.get_dtype():
                    counts[_HALVES.get(part.get_dtype(), torch.float32)] += math.prod(part.get_shape())
    elif path.suffix == ".bin":
        values = torch.load(path, map_location="cpu", weights_only=True, mmap=True).values()
        # Tied weights are saved once, and listed twice.
        for tensor in {value.data_ptr(): value for value in values if torch.is_tensor(value)}.values():
            if tensor.is_floating_point():
                counts[tensor.dtype if tensor.dtype in _HALVES.values() else torch.float32] += tensor.numel()
    return counts
