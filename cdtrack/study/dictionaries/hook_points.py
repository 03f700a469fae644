"""Which site a hook point is, in TransformerLens's names or as the path of a module."""

import re
from collections.abc import Mapping

from cdtrack.domain.errors import CdtrackError

_OF_LENS = re.compile(r"blocks\.(\d+)\.((?:.*\.)?hook_\w+)")
_OF_MODULE = re.compile(r"(?:\w+\.)*(?:layers?|h|blocks)\.(\d+)(?:\.([\w.]+))?")
# The site, and how many blocks before the named one it is.
_LENS_SITES = {
    "hook_resid_pre": ("residual", 1),
    "hook_in": ("residual", 1),
    "hook_resid_post": ("residual", 0),
    "hook_out": ("residual", 0),
    "hook_mlp_out": ("mlp", 0),
    "mlp.hook_out": ("mlp", 0),
    "hook_attn_out": ("attention", 0),
    "attn.hook_out": ("attention", 0),
}
# These put a norm between a branch and the residual sum. TransformerLens reads after it, and cdtrack before.
_NORMED_BRANCHES = re.compile(r"gemma[2-9].*|olmo[2-9].*")

_Modules = Mapping[str, tuple[str, ...]]
_USUAL = {"mlp": ("mlp", "feed_forward"), "attention": ("self_attn", "self_attention", "attention", "attn")}
_LIKE_BERT: _Modules = {"mlp": ("output.dense",), "attention": ("attention.output.dense",)}
# By model type. A test holds these to the engine's families.
MODULES: dict[str, _Modules] = {
    **dict.fromkeys(
        ("bert", "camembert", "deberta", "deberta-v2", "electra", "roberta", "xlm-roberta"), _LIKE_BERT
    ),
    "bloom": {"mlp": ("mlp.dense_4h_to_h",), "attention": ("self_attention.dense",)},
    "distilbert": _USUAL | {"mlp": ("ffn",)},
    "mpt": _USUAL | {"mlp": ("ffn.down_proj",)},
    "opt": _USUAL | {"mlp": ("fc2",)},
}


def site_of(hook_point: str, model_type: str) -> tuple[str, int] | None:
    """The site and layer. None for a name that says nothing of them; an error for one that is no site."""
    found: tuple[str, int] | None = None
    if named := _OF_LENS.fullmatch(hook_point):
        site, before = _LENS_SITES.get(named[2], ("", 0))
        if (
            site
            and (site == "residual" or not _NORMED_BRANCHES.fullmatch(model_type))
            and int(named[1]) >= before
        ):
            found = site, int(named[1]) - before
    elif named := _OF_MODULE.fullmatch(hook_point):
        sites = {name: site for site, names in MODULES.get(model_type, _USUAL).items() for name in names}
        if named[2] is None or named[2] in sites:
            found = sites.get(named[2] or "", "residual"), int(named[1])
    elif not re.search("hook_|embed|^wte$", hook_point):
        return None
    if found is None:
        raise CdtrackError(
            f"its hook point is {hook_point}, which in a {model_type} model is none of the sites: "
            "a block's output, or its MLP's or attention's before any norm"
        )
    return found
