"""Where a model keeps its blocks, its sites and its head."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from cdtrack_runner.engine.errors import EngineError


@dataclass(frozen=True)
class Family:
    blocks: str  # the list of blocks
    site: str  # within a block: the module whose output is the MLP's, before any norm or residual sum
    head: tuple[str, ...]  # the modules that lead from the last block's output to the logits


# By `model_type`, for the designs that `_discover` does not find.
FAMILIES = {
    "bert": Family("bert.encoder.layer", "output.dense", ("cls",)),
    "camembert": Family("roberta.encoder.layer", "output.dense", ("lm_head",)),
    "distilbert": Family(
        "distilbert.transformer.layer",
        "ffn",
        ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
    ),
    "modernbert": Family("model.layers", "mlp", ("model.final_norm", "head", "decoder")),
    "roberta": Family("roberta.encoder.layer", "output.dense", ("lm_head",)),
    "xlm-roberta": Family("roberta.encoder.layer", "output.dense", ("lm_head",)),
}

_FINAL_NORMS = ("norm", "final_layer_norm", "final_layernorm", "final_norm", "ln_f")


@dataclass(frozen=True)
class Anatomy:
    model: Any
    family: Family
    blocks: list[nn.Module]
    sites: list[nn.Module]

    def site_path(self, layer: int) -> str:
        return f"{self.family.blocks}.{layer}.{self.family.site}"


def dissect(model: Any) -> Anatomy:
    family = FAMILIES.get(model.config.model_type) or _discover(model)
    blocks = list(model.get_submodule(family.blocks))
    return Anatomy(model, family, blocks, [block.get_submodule(family.site) for block in blocks])


def unknown_design(model: Any, cause: str) -> EngineError:
    return EngineError(
        f"cdtrack cannot find the MLP's output in a {model.config.model_type} model: {cause}. "
        "Add a row for it to FAMILIES in cdtrack_runner/engine/model/families.py."
    )


def _discover(model: Any) -> Family:
    paths = {module: path for path, module in model.named_modules()}
    lists = [
        module
        for module in model.base_model.children()
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers
    ]
    if len(lists) != 1 or not all(hasattr(block, "mlp") for block in lists[0]):
        raise unknown_design(model, "it has no single list of blocks that each have an `mlp`")
    norms = [module for name, module in model.base_model.named_children() if name in _FINAL_NORMS]
    head = [*norms, model.get_output_embeddings()]
    return Family(paths[lists[0]], "mlp", tuple(paths[module] for module in head if module is not None))
