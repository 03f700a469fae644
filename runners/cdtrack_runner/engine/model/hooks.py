"""Reading and replacing what a module computes, for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def hidden(output: Any) -> Tensor:
    """Some modules return their hidden states inside a tuple."""
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def edited(module: nn.Module, edit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """`edit` sees the module's output, and may return another."""

    def hook(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        new = edit(hidden(output))
        return new if new is None or isinstance(output, Tensor) else (new, *output[1:])

    with module.register_forward_hook(hook):
        yield


@contextmanager
def bypassed(module: nn.Module, instead: Callable[..., Any]) -> Iterator[None]:
    """The module does none of its own work."""
    before, module.forward = vars(module).get("forward"), instead
    try:
        yield
    finally:
        if before is None:
            del module.forward
        else:
            module.forward = before
