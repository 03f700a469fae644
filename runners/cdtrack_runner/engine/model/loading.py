"""Models and tokenizers from folders, running no code that came with them unless it is trusted."""

import copy
import hashlib
import json
import os
import pickle
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import accelerate
import tokenizers
import torch
import transformers
from safetensors import SafetensorError

from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.model import optional_kernels, placement, tensors

# Otherwise a .bin checkpoint asks the hub to convert it.
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
transformers.logging.disable_progress_bar()


# Far from the seeds that people train with, so that an untrained control never equals the run's own initial weights.
_FIRST_UNTRAINED_SEED = 73_939_133


@dataclass(frozen=True)
class Trust:
    """What a checkpoint may run on this machine."""

    remote_code: bool = False
    pickles: bool = False


class Untrusted(EngineError):
    def __init__(self, needs: str, reason: str) -> None:
        super().__init__(reason)
        self.needs = needs  # a field of Trust


class SurplusTensors(EngineError):
    """The checkpoint has tensors that its architecture lacks. transformers would drop them, and so run a different model."""


def needs_own_code(config: Path) -> bool:
    """Whether the model needs the Python code that came with it, which is so only if transformers lacks the architecture.

    Otherwise every worker uses transformers' code, and gets the same result.
    """
    settings = json.loads(config.read_bytes())
    return "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING


@contextmanager
def linked(paths: Mapping[str, Path]) -> Iterator[Path]:
    """A temporary folder of links to these files, so that transformers and peft can see no others."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, path in paths.items():
            Path(scratch, Path(name).name).symlink_to(path)
        yield Path(scratch)


def load_model(folder: Path, kind: str, device: torch.device, trust: Trust | None = None) -> Any:
    """The folder's model on the device, in float32."""
    model = read_model(folder, kind, torch.float32, trust or Trust())
    placement.place(model, placement.Placement(device))
    return model


def read_model(folder: Path, kind: str, dtype: torch.dtype, trust: Trust) -> Any:
    """The folder's model on the CPU. Weights that were saved in `dtype` are not copied, but mapped from their files."""
    own_code = _may_run_own_code(folder, trust)
    config = json.loads((folder / "config.json").read_bytes())
    # Refused before loading, since a quantised model's loader may also download kernels and run them.
    if config.get("quantization_config"):
        raise EngineError(
            "The checkpoint is quantised, and cdtrack measures in float32. Use the original weights."
        )
    try:
        model, info = tensors.auto_class(config.get("model_type"), kind).from_pretrained(
            folder,
            dtype=dtype,
            use_kernels=False,
            **tensors.NO_KERNELS,
            # In transformers 5.9, a config's `_attn_implementation` and the like override the arguments above.
            **{f"_{name}": None for name in tensors.NO_KERNELS},
            **tensors.UNWRAPPED,
            trust_remote_code=own_code,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except pickle.UnpicklingError as error:
        if not trust.pickles:
            reason = "The weights are a pickle that holds more than tensors, and could run code."
            raise Untrusted("pickles", reason) from error
        # transformers accepts weights_only=False, but does not pass it on. So we unpickle the files, and load a
        # copy that holds only tensors.
        with tempfile.TemporaryDirectory() as scratch:
            _copy_tensors(folder, Path(scratch))
            return read_model(Path(scratch), kind, dtype, replace(trust, pickles=False))
    except (ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        raise EngineError(f"transformers cannot load this as a {kind} language model: {cause}") from error
    mismatch = tensors.mismatch(info, model.config.model_type, kind)
    if mismatch.absent:
        raise EngineError(f"The checkpoint {mismatch.absent}")
    if mismatch.surplus:
        raise SurplusTensors(f"The checkpoint {mismatch.surplus}")
    if dtype != torch.float32:
        _restore_buffers(model)
    optional_kernels.avoid(model)
    return model


def untrained(folder: Path, kind: str, dtype: torch.dtype, trust: Trust, seed: int) -> Any:
    """A model of the folder's config, with the weights that training would begin from."""
    own_code = _may_run_own_code(folder, trust)
    private = {f"_{name}": None for name in tensors.NO_KERNELS}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=own_code, **private)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_FIRST_UNTRAINED_SEED + seed)
        model = tensors.auto_class(config.model_type, kind).from_config(
            config, dtype=dtype, trust_remote_code=own_code, **tensors.NO_KERNELS
        )
    if dtype != torch.float32:
        _restore_buffers(model)
    optional_kernels.avoid(model)
    return model.eval()


def _may_run_own_code(folder: Path, trust: Trust) -> bool:
    """Whether the model has code of its own. Raises if that is not trusted."""
    own_code = needs_own_code(folder / "config.json")
    if own_code and not trust.remote_code:
        raise Untrusted("remote_code", "The model needs Python code that came with it.")
    return own_code


def _restore_buffers(model: Any) -> None:
    """Recomputes in float32 the buffers that are not saved, such as Gemma's embedding scale.

    Loading made them in the weights' dtype.
    """
    config = copy.deepcopy(model.config)
    for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        part.dtype = torch.float32
    with accelerate.init_empty_weights(include_buffers=False):
        outline = type(model)(config)
    saved = outline.state_dict().keys()
    for name, buffer in outline.named_buffers(remove_duplicate=False):
        if name not in saved and buffer.is_floating_point():
            owner, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(owner), own_name, buffer)


def _copy_tensors(folder: Path, into: Path) -> None:
    for path in folder.iterdir():
        if path.suffix == ".bin":
            state = torch.load(path, map_location="cpu", weights_only=False)
            torch.save(
                {name: value for name, value in state.items() if torch.is_tensor(value)}, into / path.name
            )
        else:
            (into / path.name).symlink_to(path.resolve())


def load_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, with exactly the normaliser, pre-tokenizer and post-processor that tokenizer.json holds.

    The tokenizer class of a model's family would keep only that file's vocabulary, and bring its own version of
    those steps. So that class is asked only which tokens are special.
    """
    try:
        of_class = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not (folder / "tokenizer.json").exists():
            return of_class
        saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        roles = {name: getattr(of_class, name) for name in ("pad_token", "mask_token", "unk_token")}
        roles["unk_token"] = getattr(saved.model, "unk_token", None) or roles["unk_token"]
        known = {
            name: token for name, token in roles.items() if token and saved.token_to_id(token) is not None
        }
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **known)
    except (ValueError, KeyError, TypeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise EngineError(
            f"transformers cannot load the tokenizer: {cause}. Set `tokenizer` to another."
        ) from error
    if isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE):
        # BPE dropout is for training, and would make the ids random.
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def tokenizer_of_files(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, Path(name).name).write_bytes(content)
        return load_tokenizer(Path(scratch))


def special_tokens(folder: Path) -> dict[str, str | None]:
    """The special tokens as the folder's files name them, or else as the tokenizer class of the model's family does."""
    of_class = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return {name: getattr(of_class, name) for name in ("unk_token", "mask_token", "bos_token", "eos_token")}


def fingerprint(model: Any) -> str:
    """A hash of the weights, which does not depend on the format of their files."""
    digest = hashlib.sha256()
    named = {
        re.sub(r"parametrizations\.(\w+)\.original$", r"\1", name): weight
        for name, weight in model.named_parameters()
    }
    for name, weight in sorted(named.items()):
        digest.update(name.encode())
        digest.update(weight.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()
