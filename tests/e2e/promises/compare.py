"""Tells an addition from a break."""

from collections.abc import Callable, Iterator
from typing import Any

Rule = Callable[[Any, Any], bool]


def _limit(is_as_wide: Rule) -> Rule:
    """`None` is no limit, so a limit may go but may not appear."""
    return lambda then, now: now is None or (then is not None and is_as_wide(then, now))


# By the name of a fact. Every other fact must stay as it was.
_MAY_LOOSEN: dict[str, Rule] = {
    "@accepts": lambda then, now: set(then) <= set(now),
    "@demands": lambda then, now: set(now) <= set(then),
    "@allows": _limit(lambda then, now: set(then) <= set(now)),
    "@least": _limit(lambda then, now: now <= then),
    "@most": _limit(lambda then, now: now >= then),
    # Whether one pattern includes another is not plain to see, unless it keeps it as a choice.
    "@pattern": _limit(lambda then, now: now == then or now.startswith(f"{then}|")),
}


def breaks(then: dict[str, Any], now: dict[str, Any], within: str = "") -> Iterator[str]:
    for name, promised in then.items():
        where = f"{within}{name}"
        if name not in now:
            yield f"{where} is gone"
        elif isinstance(promised, dict) and isinstance(now[name], dict):
            yield from breaks(promised, now[name], f"{where} > ")
        elif not _MAY_LOOSEN.get(name, lambda a, b: a == b)(promised, now[name]):
            yield f"{where} was {promised!r}, and is {now[name]!r}"
