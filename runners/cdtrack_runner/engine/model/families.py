"""Where a model keeps its blocks, its sites and its head."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from cdtrack_runner.engine.errors import EngineError
from cdtrack_runner.engine.model import attention_heads
from cdtrack_runner.engine.site import KINDS, Site


@dataclass(frozen=True)
class Family:
    """The dotted paths of one architecture's modules.

    `mlp` and `attention` are paths within a block, to the modules whose output comes before any norm or residual
    sum.
    """

    blocks: str  # the list of blocks
    mlp: str | None
    head: tuple[str, ...]  # the modules that lead from the last block's output to the logits
    attention: str | None = None


def _like_bert(body: str, *head: str) -> Family:
    return Family(f"{body}.encoder.layer", "output.dense", head, "attention.output.dense")


# By `model_type`, for the designs that `_discover` does not find.
FAMILIES = {
    "albert": Family(
        "albert.encoder.albert_layer_groups",
        "albert_layers.0.ffn_output",
        ("predictions",),
        "albert_layers.0.attention.dense",
    ),
    "bert": _like_bert("bert", "cls"),
    "bloom": Family(
        "transformer.h", "mlp.dense_4h_to_h", ("transformer.ln_f", "lm_head"), "self_attention.dense"
    ),
    "camembert": _like_bert("roberta", "lm_head"),
    "deberta": _like_bert("deberta", "cls"),
    "deberta-v2": _like_bert("deberta", "cls"),
    "distilbert": Family(
        "distilbert.transformer.layer",
        "ffn",
        ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"),
        "attention",
    ),
    "electra": _like_bert("electra", "generator_predictions", "generator_lm_head"),
    "modernbert": Family("model.layers", "mlp", ("model.final_norm", "head", "decoder"), "attn"),
    "mpt": Family("transformer.blocks", "ffn.down_proj", ("transformer.norm_f", "lm_head"), "attn"),
    "opt": Family(
        "model.decoder.layers",
        "fc2",
        ("model.decoder.final_layer_norm", "model.decoder.project_out", "lm_head"),
        "self_attn",
    ),
    "roberta": _like_bert("roberta", "lm_head"),
    "xlm-roberta": _like_bert("roberta", "lm_head"),
}

_MLPS = ("mlp", "feed_forward")
_ATTENTIONS = ("self_attn", "self_attention", "attention", "attn")
# What mixes tokens in a block, where that may be something other than attention.
_MIXERS = (*_ATTENTIONS, "linear_attn", "mamba", "mixer", "conv", "temporal_block")
_FINAL_NORMS = ("norm", "final_layer_norm", "final_layernorm", "final_norm", "ln_f", "norm_f")


@dataclass(frozen=True)
class Anatomy:
    """A model's blocks, and the module whose output is each site."""

    model: Any
    family: Family
    blocks: list[nn.Module]
    kinds: tuple[str, ...] = ("mlp",)  # the kinds of site that are read and changed
    _modules: dict[str, list[nn.Module]] = field(default_factory=dict, init=False)
    _projections: dict[int, nn.Module | None] = field(default_factory=dict, init=False)

    @property
    def config(self) -> Any:
        """For a multimodal model, that of its text part."""
        return self.model.config.get_text_config()

    @cached_property
    def sites(self) -> list[Site]:
        """The sites of these `kinds` in every block, earliest first.

        In a hybrid model, only some blocks have attention heads.
        """
        sites = (Site(kind, layer) for kind in self.kinds for layer in range(len(self.blocks)))
        return sorted(site for site in sites if site.head is None or self.has_head(site))

    @property
    def heads(self) -> int:
        """The number of attention heads in each block that has any."""
        count = getattr(self.config, "num_attention_heads", None)
        return count if isinstance(count, int) else 1

    def has_head(self, site: Site) -> bool:
        return site.head is not None and site.head < self.heads and self.projection(site.layer) is not None

    def mixers(self, layer: int) -> list[nn.Module]:
        """The block's attention, or whatever else mixes its tokens."""
        if self.family.attention:
            others = [name for name in _MIXERS if name not in _ATTENTIONS]
            return [self.modules("attention")[layer], *self._children(layer, others)]
        return self._children(layer, _MIXERS)

    def mlps(self, layer: int) -> list[nn.Module]:
        return [self.modules("mlp")[layer]] if self.family.mlp else self._children(layer, _MLPS)

    def projection(self, layer: int) -> nn.Module | None:
        """The output projection of the block's attention heads.

        None if the block has no attention that splits into heads.
        """
        if layer not in self._projections:
            projections = (attention_heads.projection_of(mixer, self.heads) for mixer in self.mixers(layer))
            self._projections[layer] = next(filter(None, projections), None)
        return self._projections[layer]

    def rank(self, site: Site) -> int:
        """The most dimensions that the site's activations can span."""
        if site.head is None:
            return self.config.hidden_size
        return attention_heads.input_width(self.projection(site.layer)) // self.heads

    def module(self, site: Site) -> nn.Module:
        if site.head is None:
            return self.modules(site.kind)[site.layer]
        projection = self.projection(site.layer)
        assert projection is not None
        return attention_heads.tap(projection, site.head, self.heads)

    def modules(self, kind: str) -> list[nn.Module]:
        """The module of this kind of site in each block. Empty if the family has no such site."""
        if kind not in self._modules:
            name = self._name_in_block(kind)
            self._modules[kind] = [] if name is None else [block.get_submodule(name) for block in self.blocks]
        return self._modules[kind]

    def site_path(self, site: Site) -> str:
        """The dotted path of the site's module or, for an attention head, of the output projection.

        It is the path in the model as transformers loads it. For ALBERT that is before `_separate_layers`, so
        several layers have the same path.
        """
        block = self.blocks[site.layer]
        if site.head is None:
            name = self._name_in_block(site.kind)
        else:
            name = next(name for name, part in block.named_modules() if part is self.projection(site.layer))
        return f"{self.family.blocks}.{getattr(block, 'shared_group', site.layer)}.{name}".rstrip(".")

    def _children(self, layer: int, names: Collection[str]) -> list[nn.Module]:
        return [child for name, child in self.blocks[layer].named_children() if name in names]

    def _name_in_block(self, kind: str) -> str | None:
        return "" if kind == "residual" else getattr(self.family, kind)


def dissect(model: Any, *kinds: str) -> Anatomy:
    """Finds the sites of these kinds, by default the MLPs."""
    kinds = kinds or ("mlp",)
    if model.config.model_type == "albert":
        _separate_layers(model, kinds)
    family = FAMILIES.get(model.config.model_type) or _discover(model, kinds[0])
    anatomy = Anatomy(model, family, list(model.get_submodule(family.blocks)), kinds)
    for kind in kinds:
        if Site(kind, 0).head is not None:
            if not any(site.kind == kind for site in anatomy.sites):
                raise unknown_design(model, kind, f"none of its blocks has a {kind}")
        elif not anatomy.modules(kind):
            raise unknown_design(model, kind, f"not all of its blocks have an `{kind}`")
    return anatomy


def unknown_design(model: Any, kind: str, cause: str) -> EngineError:
    instead = "Add" if kind == "residual" else 'Try sites = "residual", or add'
    return EngineError(
        f"cdtrack cannot find {KINDS.get(kind, kind)} in a {model.config.model_type} model: {cause}. "
        f"{instead} a row for it to FAMILIES in cdtrack_runner/engine/model/families.py."
    )


def _discover(model: Any, kind: str) -> Family:
    """Finds the `Family` of a model of the usual design: one list of blocks, whose parts have the usual names."""
    paths = {module: path for path, module in model.named_modules()}
    count = model.config.get_text_config().num_hidden_layers

    def lists(body: nn.Module) -> list[nn.ModuleList]:
        return [
            child for child in body.children() if isinstance(child, nn.ModuleList) and len(child) == count
        ]

    body = model.base_model if lists(model.base_model) else model.get_decoder()
    if len(lists(body)) != 1:
        raise unknown_design(model, kind, "it has no single list of blocks")
    (blocks,) = lists(body)

    def in_every_block(names: tuple[str, ...]) -> str | None:
        for name in names:
            if all(isinstance(getattr(block, name, None), nn.Module) for block in blocks):
                return name
        return None

    norms = [module for name, module in body.named_children() if name in _FINAL_NORMS]
    head = tuple(paths[module] for module in (*norms, model.get_output_embeddings()) if module is not None)
    return Family(paths[blocks], in_every_block(_MLPS), head, in_every_block(_ATTENTIONS))


def _separate_layers(model: Any, kinds: tuple[str, ...]) -> None:
    """ALBERT calls one module for many layers. Each gets a module of its own, over the same weights."""
    config, encoder = model.config, model.albert.encoder
    for kind in kinds:
        if config.inner_group_num != 1 and kind != "residual":
            raise unknown_design(model, kind, f"each of its layers has {config.inner_group_num} of them")
    if config.num_hidden_groups == config.num_hidden_layers:
        return
    layers = nn.ModuleList()
    for layer in range(config.num_hidden_layers):
        group = int(layer / (config.num_hidden_layers / config.num_hidden_groups))
        shared = encoder.albert_layer_groups[group]
        layers.append(copy.deepcopy(shared, {id(kept): kept for kept in (config, *shared.parameters())}))
        vars(layers[-1])["shared_group"] = group
    encoder.albert_layer_groups, config.num_hidden_groups = layers, len(layers)
