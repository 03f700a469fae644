"""One attention head's share of its attention's output.

The heads' outputs lie side by side in the input of the attention's output projection. A head's activation is its
slice of that input, through that projection and without its bias.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "Wo", "out_lin")


def projection_of(attention: nn.Module, heads: int) -> nn.Module | None:
    """The attention's output projection, or None if there is none whose input splits into `heads` equal slices.

    In BERT's design, the module that is given is itself the projection.
    """
    if not isinstance(attention, nn.Linear) and "Attention" not in type(attention).__name__:
        return None
    projections = [
        module
        for name, module in attention.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and name.rpartition(".")[2] in ("", *_PROJECTIONS)
    ]
    return projections[0] if len(projections) == 1 and input_width(projections[0]) % heads == 0 else None


def input_width(projection: Any) -> int:
    return projection.nx if isinstance(projection, Conv1D) else projection.in_features


def activation(projection: Any, entering: Tensor, head: int, heads: int) -> Tensor:
    """One head's activation (..., d), from `entering`, the projection's input."""
    matrix = projection.weight if isinstance(projection, Conv1D) else projection.weight.T
    return entering.chunk(heads, -1)[head] @ matrix.chunk(heads)[head].to(entering)


def tap(projection: nn.Module, head: int, heads: int) -> nn.Module:
    """An identity module through which the head's activation passes, so that the head can be hooked like any other site.

    If a hook changes the tap's output, the difference is added to the projection's output.
    """
    # Kept among plain attributes, so that the model's own list of modules stays as it is.
    taps = vars(projection).setdefault("head_taps", {})
    if head not in taps:
        taps[head] = nn.Identity()
        # Prepended, so that any other hook on the projection sees the changed output.
        projection.register_forward_hook(partial(_through_tap, head, heads), prepend=True)
    return taps[head]


def _through_tap(head: int, heads: int, projection: Any, inputs: Any, output: Tensor) -> Tensor | None:
    own_tap = projection.head_taps[head]
    # If nothing hooks or bypasses the tap, the head's activation need not be computed.
    if not own_tap._forward_hooks and "forward" not in vars(own_tap):
        return None
    own = activation(projection, inputs[0], head, heads)
    return output + (own_tap(own) - own)
