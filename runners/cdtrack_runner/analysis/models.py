"""A user's models and tokenizer, as a worker would have loaded them from files."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import extract_model_from_parallel

from cdtrack.domain.errors import CdtrackError
from cdtrack.domain.plan import Checkpoint, Shape, Tokenizer
from cdtrack.study.models import architecture, snapshots
from cdtrack.study.models import tokenizer_files as saved_tokenizers
from cdtrack_runner.editing.site import unwrapped
from cdtrack_runner.engine.model import adapters, optional_kernels, sentences, tensors

# What peft adds to the names of the base's own tensors.
_PEFT_LAYERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def by_label(given: Any) -> dict[str, Any]:
    models = {
        str(label): _without_wrappers(model)
        for label, model in (given.items() if isinstance(given, Mapping) else [("main", given)])
    }
    if not models:
        raise CdtrackError("There is no checkpoint in the dict. Give at least one model.")
    return models


def _without_wrappers(model: Any) -> Any:
    """A PeftModel gives the model of transformers inside it, whose layers still hold the adapter."""
    if isinstance(model, torch.nn.Module):
        model = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "get_base_model"):
        if any(config.peft_type != "LORA" for config in model.peft_config.values()):
            raise CdtrackError(
                "cdtrack reads only LoRA adapters. Merge this one with `merge_and_unload` first."
            )
        model = model.get_base_model()
    return unwrapped(model)


def checkpoint(label: str) -> Checkpoint:
    step = re.fullmatch(r"(?:step|checkpoint)?[-_]?([0-9]+)", label)
    return Checkpoint(label, int(step[1]) if step else None, label, "memory", files={"memory": None})


def shape(label: str, model: Any, kind: str | None) -> Shape:
    names = [
        parent.__name__ for parent in type(model).__mro__ if issubclass(parent, transformers.PreTrainedModel)
    ]
    # A user's own subclass is of the kind that it derives from.
    classes = [name for name in names if not name.endswith("PreTrainedModel")]
    return architecture.shape_of(
        f"The model {label}", model.config.to_dict() | {"architectures": classes}, kind
    )


def tokenizer_files(tokenizer: Any, model_type: str) -> Tokenizer:
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise CdtrackError(
            f"The tokenizer is a {type(tokenizer).__name__}, and not one of transformers. Load it with AutoTokenizer."
        )
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        if files := saved_tokenizers.read(snapshots.of_folder(Path(scratch)), model_type):
            return files
    raise CdtrackError("The tokenizer saves no vocabulary that cdtrack knows. Use a fast tokenizer.")


def private_copy(model: Any, kind: str, device: torch.device) -> Any:
    """The engine changes a model's modules, but never its weights. So those are shared, where type and device allow."""
    state = {name: tensor.detach() for name, tensor in model.state_dict().items()}
    if any(tensor.is_meta for tensor in state.values()):
        raise CdtrackError("Some of the model's weights are offloaded. Load it whole, without `device_map`.")
    copy = _merged(model, state, kind) if _has_adapter(model) else _built_from(model, state, kind)
    return copy.to(device)


def score_sentences(model: Any, token_ids: Sequence[Sequence[int]]) -> list[list[float]]:
    """On the CPU, as `enqueue` does it for a checkpoint in a folder."""
    return sentences.log_probabilities(private_copy(model, "causal", torch.device("cpu")), token_ids)


def _has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _built_from(model: Any, state: Mapping[str, torch.Tensor], kind: str) -> Any:
    """A model of the same class and config, in float32, without the user's hooks or wrappers."""
    config = type(model.config).from_dict(model.config.to_dict())
    copy, info = type(model).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **tensors.NO_KERNELS,
    )
    mismatch = tensors.mismatch(info, config.model_type, kind)
    if mismatch.absent or mismatch.surplus:
        raise CdtrackError(f"Built anew from its config, the model {mismatch.absent or mismatch.surplus}")
    optional_kernels.avoid(copy)
    return copy


def _merged(model: Any, state: Mapping[str, torch.Tensor], kind: str) -> Any:
    """A copy of the base, with the active adapter merged into it."""
    import peft

    status = peft.get_model_status(model)
    if status.enabled is not True or status.merged_adapters or len(status.active_adapters) != 1:
        raise CdtrackError(
            "The model must have one active adapter, enabled and not merged. Or give what `merge_and_unload` returns."
        )
    (active,) = status.active_adapters
    base_state = {
        _PEFT_LAYERS.sub("", name): tensor.to("cpu", copy=True)
        for name, tensor in state.items()
        if model.peft_config.keys().isdisjoint(name.split("."))
    }
    # The base in memory already has whatever the adapter's initialisation did to it.
    config = deepcopy(model.peft_config[active])
    config.init_lora_weights = True
    weights = peft.get_peft_model_state_dict(model, dict(state), active, save_embedding_layers=False)
    return adapters.merge(_built_from(model, base_state, kind).cpu(), config, weights)


def shared_bytes(models: Mapping[str, Any], device: torch.device) -> int:
    """How much of the last model's weights its private copy shares on a GPU, and so needs no room for."""
    model = list(models.values())[-1]
    if device.type != "cuda" or _has_adapter(model):
        return 0
    return sum(
        weight.nbytes
        for weight in model.parameters()
        if (weight.device, weight.dtype) == (device, torch.float32)
    )
