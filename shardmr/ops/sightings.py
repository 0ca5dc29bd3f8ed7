"""Catches a name or a pattern that any one sample may lack, but that no sample at all has.

An op lists those names as `sought`. Each sample then adds to a tally, and whoever has seen all the samples checks these.
"""

from collections.abc import Iterable

from shardmr.common.errors import FieldError

WITH, WITHOUT = "with: ", "without: "


def tally(name: str, is_there: bool) -> tuple[str, int]:
    return (WITH if is_there else WITHOUT) + name, 1


def never_seen(tallies: Iterable[str]) -> list[str]:
    """What some samples lacked and none had, by the names of the tallies."""
    names = set(tallies)
    lacked = sorted(name.removeprefix(WITHOUT) for name in names if name.startswith(WITHOUT))
    return [name for name in lacked if WITH + name not in names]


def check_all_seen(tallies: Iterable[str], example: str = "") -> None:
    if missing := never_seen(tallies):
        raise FieldError(
            f'"{missing[0]}" matches no field in any sample. {example}Correct it or leave it out, and check that no earlier op '
            'drops the fields. Alternatives go into one pattern, as in "*.jpg;*.png".'
        )
