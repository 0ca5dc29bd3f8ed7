"""The interface that each kind of store implements."""

import marshal
import os
from collections.abc import Collection, Generator, Iterable, Iterator, KeysView, Mapping
from typing import Any, NamedTuple, Protocol

CHUNK = 256 * 1024


class Stat(NamedTuple):
    size: int | None = None
    version: str | None = None
    """Changes whenever the content does: a modification time or an ETag."""
    is_folder: bool = False
    ranges: bool = True
    """Whether a part of the file can be fetched without what precedes it."""


class Listing(Mapping[str, Stat]):
    """A folder's entries, in half the memory of a dict."""

    def __init__(self, entries: Iterable[tuple[str, Iterable[Any]]] = ()) -> None:
        self.packed = {name: marshal.dumps(tuple(stat)) for name, stat in entries}

    def __getitem__(self, name: str) -> Stat:
        return unpacked_stat(self.packed[name])

    def get(self, name: str, default: Any = None) -> Any:
        return unpacked_stat(found) if (found := self.packed.get(name)) else default

    def __contains__(self, name: object) -> bool:
        return name in self.packed

    def __iter__(self) -> Iterator[str]:
        return iter(self.packed)

    def __len__(self) -> int:
        return len(self.packed)

    def keys(self) -> KeysView[str]:
        return self.packed.keys()

    def names_of_files(self) -> Iterator[str]:
        return (name for name, stat in self.packed.items() if not marshal.loads(stat)[2])


def unpacked_stat(packed: bytes) -> Stat:
    return tuple.__new__(Stat, marshal.loads(packed))


class Upload(Protocol):
    """A file on its way to its final name. Until `publish`, nothing is under that name."""

    def write(self, data: bytes) -> object: ...

    def publish(self) -> str | None:
        """Make the file appear, whole. Returns its version, if that is known to be this upload's."""

    def discard(self) -> None: ...


class Backend:
    """One kind of storage. Methods raise their library's own errors; `Location` words and retries them."""

    can_list = True

    def stat(self, url: str) -> Stat:
        raise NotImplementedError

    def chunks(self, url: str, start: int, end: int | None, version: str | None = None) -> Generator[bytes, None, None]:
        """With a `version`, no byte of another one is given: that is a `ChangedError`."""
        raise NotImplementedError

    def entries(self, url: str) -> Mapping[str, Stat]:
        raise NotImplementedError

    def names(self, url: str) -> Iterable[str]:
        """Those of the entries, where that takes less time."""
        return self.entries(url)

    def glob(self, pattern: str) -> list[str]:
        raise NotImplementedError

    def create(self, url: str, scratch: str | None, durable: bool) -> Upload:
        """Start a file. A store that needs a temporary name puts it in `scratch`, or beside the file."""
        raise NotImplementedError

    def remove(self, url: str) -> None:
        raise NotImplementedError

    def abort_uploads(self, folder: str, names: Collection[str], likely: Collection[str]) -> None:
        """Drop unfinished uploads to `names`, on stores where these are not files. `likely` are the first to try."""


def temporary_name(name: str) -> str:
    return f".{name}.{os.urandom(6).hex()}.tmp"


def final_name(temporary: str) -> str:
    return temporary[1:].rsplit(".", 2)[0]
