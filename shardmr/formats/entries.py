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


def values_in(value: Any) -> list[Any]:
    """A field's one value, or all those that its entries hold."""
    if not isinstance(value, Entries):
        return [value]
    return [own for entry in value if entry is not None for own in values_in(entry)]


def spread(sample: Mapping[Any, Any]) -> dict[Any, Any]:
    """For display: each entry as a field of its own, with its sample's key before the name, sample after sample."""
    lists = {name: value for name, value in sample.items() if isinstance(value, Entries)}
    fields, keys = {name: sample[name] for name in sample if name not in lists}, sample.get(KEYS) or ()
    for at in range(max(map(len, lists.values()), default=0)):
        key = keys[at] if len(set(keys)) == len(keys) > at else at
        fields |= spread(
            {f"{key}.{name}": own[at] for name, own in lists.items() if at < len(own) and own[at] is not None}
        )
    return fields
