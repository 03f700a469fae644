"""Plug-ins: dictionary methods that other installed packages provide."""

import logging

from cdtrack.domain import methods
from cdtrack.domain.errors import first_line

log = logging.getLogger(__name__)


def usable() -> list[str]:
    """The ids of the installed methods that can be imported here. The others are left to other workers."""
    method_ids = []
    for method, entry in methods.plug_ins().items():
        try:
            entry.load().fit  # noqa: B018 - this raises if the module has no `fit`
        except Exception as error:
            log.warning(
                "Leaving the method %s to other workers. %s: %s.",
                entry.name,
                type(error).__name__,
                first_line(error),
            )
        else:
            method_ids.append(method)
    return method_ids
