"""Reading and replacing what a module computes, for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn


class StopPass(Exception):
    """Raised from a hook to end a forward pass, once all that is wanted of it has been computed."""


def hidden(output: Any) -> Tensor:
    """The hidden states in a module's output. Some modules return them as the first item of a tuple."""
    return output if isinstance(output, Tensor) else output[0]


def with_hidden(output: Any, new: Tensor) -> Any:
    """A module's output, with `new` in place of its hidden states."""
    return new if isinstance(output, Tensor) else (new, *output[1:])


def with_entering(entering: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A block's arguments, with `entering` in place of the hidden states that it was given."""
    return ((entering, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": entering})


@contextmanager
def edited(module: nn.Module, edit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Within the block, `edit` is called on the module's output. If it returns a tensor, that replaces the output."""

    def hook(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        new = edit(hidden(output))
        return None if new is None else with_hidden(output, new)

    with module.register_forward_hook(hook):
        yield


@contextmanager
def bypassed(module: nn.Module, instead: Callable[..., Any]) -> Iterator[None]:
    """Calls of the module go to `instead`."""
    before, module.forward = vars(module).get("forward"), instead
    try:
        yield
    finally:
        if before is None:
            del module.forward
        else:
            module.forward = before


def only_at(module: nn.Module, places: Tensor) -> AbstractContextManager[None]:
    """A module that acts on each token by itself, as an MLP does, is run at just these tokens. It gives zero at the others.

    `places` counts the tokens of all sequences in turn.
    """
    forward = module.forward

    def at_places(entering: Tensor) -> Any:
        output = forward(entering.flatten(0, -2)[places][None])
        rows = hidden(output).flatten(0, -2)
        everywhere = rows.new_zeros(entering.shape[:-1].numel(), rows.shape[1]).index_put((places,), rows)
        return with_hidden(output, everywhere.view(*entering.shape[:-1], -1))

    return bypassed(module, at_places)


def surround(module: nn.Module, context: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, each call of the module runs within a new `context()`."""
    # A `partial` and not a closure, which `deepcopy` would leave calling the original module. ALBERT's layer is
    # deep-copied.
    module.forward = update_wrapper(partial(_call_within, context, module.forward), module.forward)


def _call_within(
    context: Callable[[], AbstractContextManager[None]],
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with context():
        return call(*args, **kwargs)
