"""Models and tokenizers from folders, in float32, without running any code that came with them."""

import hashlib
import os
import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from cdtrack_runner.engine.errors import EngineError

# Otherwise a .bin checkpoint asks the hub to convert it.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
transformers.logging.disable_progress_bar()

_CLASSES = {"causal": "AutoModelForCausalLM", "masked": "AutoModelForMaskedLM"}


def load_model(folder: Path, kind: str, device: torch.device) -> Any:
    try:
        model, info = getattr(transformers, _CLASSES[kind]).from_pretrained(
            folder,
            dtype=torch.float32,
            # Said outright, since a config may name an attention kernel to download and run.
            attn_implementation=None,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except pickle.UnpicklingError as error:
        raise EngineError(
            "The weights are a pickle that holds more than tensors, and could run code. Save them as safetensors."
        ) from error
    except (ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise EngineError(
            f"transformers cannot load this as a {kind} language model with its own code: {cause}"
        ) from error
    # transformers fills these with random numbers, and goes on.
    absent = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    if absent:
        raise EngineError(
            f"The checkpoint lacks {len(absent)} of a {kind} language model's weights, such as {absent[0]}. "
            "Use one that was saved with its language-model head."
        )
    # Weights may still be mapped from their file, which a training run could overwrite.
    for weight in model.parameters():
        weight.data = weight.data.to(device, copy=True)
    return model.to(device)


def load_tokenizer(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, KeyError, TypeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise EngineError(
            f"transformers cannot load the tokenizer: {cause}. Set `tokenizer` to another."
        ) from error


def fingerprint(model: Any) -> str:
    """Equal for equal weights, however their files were written."""
    digest = hashlib.sha256()
    for name, weight in sorted(model.named_parameters()):
        digest.update(name.encode())
        digest.update(weight.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
