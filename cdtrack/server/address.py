"""A page's address: reading its parameters, and writing another's."""

import math
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from cdtrack.domain.errors import CdtrackError


class BadAddress(CdtrackError):
    pass


def link(page: str, /, **parameters: Any) -> str:
    """Relative, so that it also leads there under a proxy's prefix."""
    given = {name: value for name, value in parameters.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, doseq=True)}"


class Parameters:
    def __init__(self, query: QueryParams) -> None:
        if any("\0" in value for _, value in query.multi_items()):
            raise BadAddress("The address holds a NUL character.")
        self._query = query

    def __contains__(self, name: str) -> bool:
        return bool(self.texts(name))

    def texts(self, name: str) -> list[str]:
        return [value for value in self._query.getlist(name) if value]

    def text(self, name: str, default: str | None = None) -> str:
        """The first, which is the latest choice."""
        if (value := next(iter(self.texts(name)), default)) is None:
            raise BadAddress(f"The address lacks `{name}`.")
        return value

    def whole(self, name: str, default: int | None = None) -> int:
        if not re.fullmatch(
            "[0-9]{1,15}", text := self.text(name, None if default is None else str(default))
        ):
            raise BadAddress(f"`{name}` in the address should be a whole number.")
        return int(text)

    def number(self, name: str) -> float:
        try:
            value = float(self.text(name))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise BadAddress(f"`{name}` in the address should be a number.")
        return value

    def choice(self, name: str, options: Sequence[str]) -> str:
        if (value := self.text(name, options[0])) not in options:
            raise BadAddress(f"`{name}` in the address should be one of: {', '.join(options)}.")
        return value
