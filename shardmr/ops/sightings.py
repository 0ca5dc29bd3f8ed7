"""Catches a name or a pattern that any one sample may lack, but that no sample at all has.

An op lists those names as `sought`. Each sample then adds to a tally, and whoever has seen all the samples checks these.
"""

from collections.abc import Iterable

from shardmr.common.errors import FieldError, UsageError

WITH, WITHOUT = "with: ", "without: "
PARTNER = "a partner in "
"""Starts what an inner join seeks."""
KEY_ADVICE = (
    'Compare the keys on both sides: a sample\'s __key__ has no extension, and "007" is not 7. key= and other_key= take a '
    "field, or a function that makes them agree."
)


def tally(name: str, is_there: bool) -> tuple[str, int]:
    return (WITH if is_there else WITHOUT) + name, 1


def never_seen(tallies: Iterable[str]) -> list[str]:
    """What some samples lacked and none had, by the names of the tallies."""
    names = set(tallies)
    lacked = sorted(name.removeprefix(WITHOUT) for name in names if name.startswith(WITHOUT))
    return [name for name in lacked if WITH + name not in names]


def check_all_seen(tallies: Iterable[str], example: str = "") -> None:
    if missing := never_seen(tallies):
        if missing[0].startswith(PARTNER):
            raise UsageError(f"{missing[0].removeprefix(PARTNER)} matched none of its samples. {KEY_ADVICE}")
        raise FieldError(
            f'"{missing[0]}" matches no field in any sample. {example}Correct it or leave it out, and check that no earlier op '
            'drops the fields. Alternatives go into one pattern, as in "*.jpg;*.png".'
        )
