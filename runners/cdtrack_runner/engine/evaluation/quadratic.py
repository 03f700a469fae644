"""A KL to second order: for a small change δ of the activation it is ½ δᵀGδ, with G the Fisher matrix at the site."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel


def slope(function: Callable[[Tensor], Tensor], at: Tensor, along: Tensor) -> Tensor:
    """The directional derivative of `function` at the point `at`, in the direction `along`."""
    # The fused attention kernels have no forward-mode derivative.
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        output = forward_ad.unpack_dual(function(forward_ad.make_dual(at.contiguous(), along)))
        return output.primal * 0 if output.tangent is None else output.tangent


@contextmanager
def plain_experts(model: Any) -> Iterator[None]:
    """Runs a mixture of experts without its grouped kernels, which have no forward-mode derivative."""
    config = model.config.get_text_config()
    before, config._experts_implementation = config._experts_implementation, "eager"
    try:
        yield
    finally:
        config._experts_implementation = before


def kl(logit_slopes: Tensor, p: Tensor) -> Tensor:
    """From the logits' derivatives along δ (n, m, V) and p (n, V): half their variance under p, (n, m)."""
    centred = logit_slopes - (logit_slopes * p[:, None]).sum(-1, keepdim=True)
    return centred.square_().mul_(p[:, None]).sum(-1) / 2
