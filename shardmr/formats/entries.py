"""Fields that hold a list of files, as a packed row does: one entry for each of its samples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shardmr.common.errors import FieldError
from shardmr.formats.names import KEYS


class Entries(list[Any]):
    """Each entry is a value of the field, and is decoded and stored as one. None stands for a sample without the field."""


class Keys(list[str]):
    """A row's `__keys__`. Until the row is stored, it also knows where its samples came from."""

    def __init__(self, keys: Iterable[str] = (), urls: Sequence[str] = ()) -> None:
        super().__init__(keys)
        self.urls = urls


def each_entry(entries: list[Any], change: Callable[[int], Any], sample: Mapping[str, Any]) -> Entries:
    """What `change` gives for the number of each entry. An error names the entry's own sample."""
    changed = Entries()
    try:
        for at in range(len(entries)):
            changed.append(change(at))
    except FieldError as error:
        keys, at = sample.get(KEYS), len(changed)
        if not isinstance(keys, list) or len(keys) != len(entries):
            raise FieldError(f"In entry {at} of a list: {error}") from error
        if keys[at] == sample.get("__key__"):
            raise
        url = "".join(getattr(keys, "urls", ())[at : at + 1])
        raise FieldError(f'In the row\'s sample "{keys[at]}"{f" of {url}" * bool(url)}: {error}') from error
    return changed
