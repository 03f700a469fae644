"""Numbers and names as the page writes them."""

import math

UNDEFINED = "–"


def number(value: float | None) -> str:
    """Three significant digits, and an exponent only where zeros would be hard to count."""
    if value is None:
        return UNDEFINED
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e7:
        return f"{value:.2e}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def percent(share: float | None) -> str:
    """Never rounds to all or to nothing."""
    if share is None:
        return UNDEFINED
    if 0 < share < 0.0005:
        return "<0.1%"
    if -0.0005 < share < 0:
        return "just under 0%"
    if 0.9995 <= share < 1:
        return ">99.9%"
    return f"{share:,.0%}" if share in (0, 1) else f"{share:,.1%}"


def level(share: float) -> str:
    """A share that someone chose, with all its digits."""
    return f"{100 * share:.12g}%"


def points(share: float | None) -> str:
    return number(None if share is None else 100 * share)


def whole(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:,.0f}"


def count(n: float, noun: str, plural: str | None = None) -> str:
    return f"{whole(n)} {noun if n == 1 else plural or noun + 's'}"


def some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{0 if seconds >= 10 * length else 1}f} {unit}"
    return f"{seconds:.0f} s"
