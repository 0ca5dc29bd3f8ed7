"""Which class a loose file has, by the folders that it lies in."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from shardmr.errors import UsageError
from shardmr.storage.location import Location

Labeller = Callable[[str], int | None]
"""Gives a path below the folder its class, if it has one."""

_SPLIT = re.compile(r"(?i)(\w+[-_])?(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)[-_ ]?(\d*|set|data)")

logger = logging.getLogger("shardmr")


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
    inner = Counter(name.partition("/")[2] for name in subfolders if "/" in name)
    splits = [name for name in top if _SPLIT.fullmatch(name)]
    if splits == top and (inner or len(top) > 1):
        if not inner:
            logger.warning(
                "%s: %s are splits, so no sample gets a cls. If they are classes, pass classes=.", folder, top
            )
        numbers = {name: n for n, name in enumerate(sorted(inner))}
        return lambda path: numbers[path.split("/")[1]] if path.count("/") > 1 else None
    if len(splits) > 1 or (len(top) > 1 and sum(count == len(top) for count in inner.values()) > 1):
        logger.warning(
            "%s: taking %s for the classes, though they look like splits. Name the classes with classes= (--classes).",
            folder, top[:5],
        )  # fmt: skip
    numbers = {name: n for n, name in enumerate(top)}
    return lambda path: numbers[path.partition("/")[0]]
