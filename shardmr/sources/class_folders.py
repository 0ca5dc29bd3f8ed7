"""Which class a loose file has, by the folders that it lies in."""

import re
from collections.abc import Callable, Collection, Mapping

from shardmr.common.errors import UsageError
from shardmr.storage.location import Location

Labeller = Callable[[str], int | None]
"""Gives a path below the folder its class, if it has one."""

_SPLIT = re.compile(
    r"(\w+[-_])?(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?|h[eo]ld[-_ ]?out|unlabell?ed)[-_ ]?(\d*|set|data)",
    re.IGNORECASE,
)


def by_names(folder: Location, classes: Mapping[str, int]) -> Labeller:
    """The first folder on a path that is one of the classes decides."""

    def label(path: str) -> int | None:
        folders = path.split("/")[:-1]
        name = next((name for name in folders if name in classes), None)
        if name is None and not all(map(_SPLIT.fullmatch, folders)):
            raise UsageError(f"{folder / path} lies in no folder that classes= names. Add its class, or move it away.")
        return None if name is None else classes[name]

    return label


def by_order(folder: Location, subfolders: Collection[str]) -> Labeller:
    """The subfolders are the classes, in sorted order. If they are splits, theirs are, numbered alike in all."""
    top = sorted(name for name in subfolders if "/" not in name)
    inner = {name: set[str]() for name in top}
    for outer, _, name in (path.partition("/") for path in subfolders if "/" in path):
        inner[outer].add(name)
    splits = [name for name in top if _SPLIT.fullmatch(name)]
    below_splits = set[str]().union(*(inner[name] for name in splits))
    if splits and (below_splits or len(top) > 1) and all(name in splits or inner[name] & below_splits for name in top):
        numbers = {name: n for n, name in enumerate(sorted(set[str]().union(*inner.values())))}
        return lambda path: numbers[path.split("/")[1]] if path.count("/") > 1 else None
    if len(splits) > 1 or below_splits or len(set.intersection(*inner.values())) > 1:
        deeper = sorted(set[str]().union(*inner.values()))
        raise UsageError(
            f"In {folder}, the classes could be {top[:5]}{f', or the folders below, such as {deeper[:5]}' if deeper else ''}"
            ", since some of those look like splits. List the class folders in classes= (--classes), or pass classes=False "
            "(--no-classes)."
        )
    numbers = {name: n for n, name in enumerate(top)}
    return lambda path: numbers[path.partition("/")[0]]
