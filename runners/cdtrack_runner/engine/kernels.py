"""Products with the model's frozen weights, where most of the time goes: their kernel and their precision."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

# torch sends float32 products to MKL. On an AMD processor with AVX-512, that runs at little over half of oneDNN's
# speed. On Intel's, and on AMD's without AVX-512, MKL is at least as fast, and twice as fast on some transposed weights.
_MKL_IS_SLOW = (
    torch.backends.mkl.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
)
_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _MKL_IS_SLOW else None
# Below this many multiplications, calling oneDNN costs more than it saves.
_SMALL = 2**21
# A CPU converts this many bfloat16 weights to float32 at a time. Whole matrices would leave large holes in the heap
# when they are freed.
_WIDENED_AT_ONCE = 2**19

_precision: ContextVar[str] = ContextVar("precision", default="float32")


@contextmanager
def precision(name: str) -> Iterator[None]:
    """Within the block, `linear` multiplies in "float32", "tf32" or "bfloat16". Other operations are not affected.

    A CPU has no TF32, and uses float32 for it.
    """
    token = _precision.set(name)
    try:
        yield
    finally:
        _precision.reset(token)


@contextmanager
def _tf32() -> Iterator[None]:
    """Turns on torch's global TF32 flag for one product.

    Left on, it would reach attention, and Pythia's scores are too large for TF32.
    """
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`values @ weight.T + bias`, computed on the weight's device. Not differentiable.

    The result has the dtype and device of `values`. A weight in bfloat16 is converted to float32, unless the
    current `precision` is bfloat16.
    """
    if _precision.get() != "bfloat16":
        rows = max(1, _WIDENED_AT_ONCE // max(1, weight.shape[1]))
        if weight.is_cpu and weight.dtype == torch.bfloat16 and len(weight) > rows:
            product = torch.cat([linear(values, part) for part in weight.split(rows)], -1)
            return product if bias is None else product + bias
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    inputs = values.to(weight)
    # The kernel adds the bias only if `values` needed no conversion. Otherwise it is added afterwards, unrounded.
    fused_bias = bias if inputs is values else None
    if _ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and values.numel() * len(weight) >= _SMALL:
        product = _ONEDNN(inputs, weight, fused_bias, "none", [], "").to(values)
    else:
        with _tf32() if _precision.get() == "tf32" else nullcontext():
            product = nn.functional.linear(inputs, weight, fused_bias).to(values)
    return product if bias is None or fused_bias is bias else product + bias


class Linear:
    """A frozen linear layer that caches a bfloat16 copy of its weights, the first time that it runs in that precision.

    It serves the unembedding, whose products have so few rows that rounding the weights each time would dominate.
    `memory.limits` counts the copy.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self.bias = weight, bias
        self._rounded: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        """(outputs, inputs), rounded if the current `precision` is bfloat16."""
        if _precision.get() != "bfloat16":
            return self._weight
        if self._rounded is None:
            self._rounded = self._weight.bfloat16()
        return self._rounded

    def rows(self, outputs: Tensor) -> Tensor:
        """The weights of some outputs, never rounded."""
        return self._weight[outputs]

    def __call__(self, values: Tensor) -> Tensor:
        return _Product.apply(values, self.weight, self.bias)


def _in_current_precision(weight: Tensor) -> Tensor:
    """The weight, rounded for this one product if need be. Caching every rounded matrix would take 50% more memory."""
    return weight.bfloat16() if _precision.get() == "bfloat16" else weight


class _Product(torch.autograd.Function):
    """`linear`, made differentiable with respect to `values`.

    It saves the original weight for the backward pass. Plain autograd would save the converted copy of every
    matrix.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight, ctx.precision = weight, _precision.get()
        return linear(values, _in_current_precision(weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # On a GPU, autograd runs this in a thread of its own, which does not see the caller's `precision`.
        with precision(ctx.precision):
            return linear(gradient, _in_current_precision(ctx.weight).T), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Tensor | None) -> Tensor:
        return linear(tangent, _in_current_precision(ctx.weight))


def adopt(model: nn.Module) -> None:
    """Makes the model's linear layers use `linear` for their products from now on."""
    for module in model.modules():
        kind = parametrize.type_before_parametrizations(module)
        # Other subclasses of nn.Linear, such as routers, compute something else.
        if kind in (nn.Linear, Conv1D) or kind.__name__ == "FalconLinear":
            layer: Any = module
            is_placed = parametrize.is_parametrized(module)
            # The matrix in the type and on the device that `placement` gave it.
            weight = layer.parametrizations.weight.original if is_placed else layer.weight
            if kind is Conv1D and _ONEDNN and weight.is_cpu:
                # The same matrix, laid out as nn.Linear's is. oneDNN multiplies with that 1.5 times as fast.
                weight.data = weight.data.T.contiguous().T
            layer.forward = partial(_multiply, weight.T if kind is Conv1D else weight, layer.bias)


def _multiply(weight: Tensor, bias: Tensor | None, values: Tensor) -> Tensor:
    return _Product.apply(values, weight, bias)
