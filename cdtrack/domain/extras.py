"""What an installation without the extra `worker` is told."""

import importlib.util

from cdtrack.domain.errors import CdtrackError


def require_worker(what: str = "This command") -> None:
    if missing := [
        name for name in ("torch", "transformers", "psutil") if not importlib.util.find_spec(name)
    ]:
        raise CdtrackError(
            f"{what} needs {missing[0]}. Install cdtrack with its worker extra: "
            "`pip install '.[worker]'` in a checkout, or add [worker] to the wheel or URL that you installed."
        )
