"""Other packages' methods that this worker can run."""

import logging

from cdtrack.domain import methods
from cdtrack.domain.errors import first_line

log = logging.getLogger(__name__)


def usable() -> list[str]:
    """Their ids. One that cannot be imported here is left to other workers."""
    found = []
    for method, entry in methods.plug_ins().items():
        try:
            entry.load().fit  # noqa: B018 - it raises if there is none
        except Exception as error:
            log.warning(
                "Leaving the method %s to other workers. %s: %s.",
                entry.name,
                type(error).__name__,
                first_line(error),
            )
        else:
            found.append(method)
    return found
