"""Keeps a model on transformers' own torch code, whatever else is installed.

On a GPU, transformers runs linear attention and Mamba through the packages below if they import. fla refuses float32,
and none of their kernels has a forward-mode derivative.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from transformers.integrations import hub_kernels

from cdtrack_runner.engine.model.hooks import surround

_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")


def avoid(model: nn.Module) -> None:
    """Keeps this model from using those packages.

    Another model in the process, such as one in training, still uses them.
    """
    if any(package in sys.modules for package in _PACKAGES):
        # Every module with children is wrapped, and not just the model, since the engine also calls blocks directly.
        for module in model.modules():
            if next(module.children(), None) is not None:
                surround(module, _torch_code_only)


@contextmanager
def _torch_code_only() -> Iterator[None]:
    """Pretends that an export is running, during which transformers avoids those packages.

    It has no setting for that.
    """
    is_exporting = hub_kernels.is_torchdynamo_exporting
    hub_kernels.is_torchdynamo_exporting = lambda: True
    try:
        yield
    finally:
        hub_kernels.is_torchdynamo_exporting = is_exporting
