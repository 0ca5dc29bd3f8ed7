"""Groups a tar's members into samples: in one pass, or from a table of all its members."""

import marshal
import os
import posixpath
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, groupby, repeat
from operator import itemgetter
from typing import Any

from shardmr.common.errors import DisorderError, ShardError
from shardmr.formats.names import drop_dot_slash, split_name, text
from shardmr.formats.tar.reader import COMING, LINK, WHOLE, Member, Scanner, marked_value

Sample = dict[str, Any]

_RECENT_BYTES = 32 * 2**20
_LOGGED_KEYS = 32768
_META = {"__key__", "__url__"}
_READ = 256 * 1024
_key_of, _size_of = itemgetter(0), itemgetter(3)
_BOUNDARY: Member = (b"", "", 0, 0, None)  # no member has an empty key, so this ends the sample before it


class KeyTable:
    """The fields that each key came with last, to tell a new sample from the rest of an earlier one.

    That needs two samples with no field in common. Until there are, keys only go to a log, and memory stays flat.
    """

    def __init__(self) -> None:
        self._seen: dict[Any, tuple[str, ...]] | None = None
        self._shape: tuple[str, ...] = ()
        self._common: set[str] | None = None
        self._recent: list[tuple[Any, tuple[str, ...]]] = []
        self._log: Any = None
        self._sizes: list[int] = []

    def __del__(self) -> None:
        if self._log:
            self._log.close()

    def __contains__(self, key: Any) -> bool:
        return key in self._table()

    def continues(self, key: Any, fields: tuple[str, ...]) -> bool:
        """Note a run of fields under a key. True if it shares no field with that key's previous run."""
        if fields != self._shape:
            self._shape, own = fields, set(fields) - _META
            self._common = own if self._common is None else own & self._common
        if self._seen is None and self._common:
            self._recent.append((key, self._shape))
            if len(self._recent) >= _LOGGED_KEYS:
                self._write_log()
            return False
        seen = self._table()
        earlier, seen[key] = seen.get(key), self._shape
        return earlier is not None and set(earlier).intersection(fields) <= _META

    def add_alike(self, keys: Iterable[Any], fields: tuple[str, ...]) -> bool:
        """Note many runs with the fields of the last one, if none of them can continue another."""
        if is_plain := bool(fields == self._shape and self._seen is None and self._common):
            self._recent += zip(keys, repeat(self._shape))
            if len(self._recent) >= _LOGGED_KEYS:
                self._write_log()
        return is_plain

    def _write_log(self) -> None:
        try:
            self._log = self._log or tempfile.TemporaryFile(prefix="shardmr-", buffering=0)  # noqa: SIM115
            data = marshal.dumps(self._recent)
            if self._log.write(data) == len(data):
                self._sizes.append(len(data))
                return self._recent.clear()
        except OSError:
            pass
        self._table()  # without room on disk, memory must do

    def _table(self) -> dict[Any, tuple[str, ...]]:
        if self._seen is None:
            self._seen = {}
            for size, offset in zip(self._sizes, accumulate(self._sizes, initial=0), strict=False):
                self._seen.update(marshal.loads(os.pread(self._log.fileno(), size, offset)))
            self._seen.update(self._recent)
        return self._seen


def stream_samples(scanner: Scanner, url: str, *, once: bool) -> Iterator[Sample]:
    """Samples in one pass. Raises `DisorderError` where that is not enough.

    If the stream can be read only `once`, recent payloads are kept so that links to them resolve.
    """
    label = scanner.label
    keys = KeyTable()
    sample: Sample = {}
    current = None
    batches, scanner.url = (_resolve_recent_links(scanner), None) if once else (scanner, url)

    def apart(sample: Sample) -> DisorderError:
        return _disorder(label, f'the files of sample "{sample["__key__"]}" lie apart')

    for key, field, _, size, payload in chain(chain.from_iterable(batches), [_BOUNDARY]):
        if key != current or size == WHOLE:
            if sample:
                if keys.continues(sample["__key__"], tuple(sample)):
                    raise apart(sample)
                yield sample
            if size == WHOLE:
                for sample in payload:
                    if keys.continues(sample["__key__"], tuple(sample)):
                        raise apart(sample)
                    yield sample
                sample, current = {}, None
                continue
            current = key
            sample = {"__key__": key.decode("utf-8", "surrogateescape"), "__url__": url}
        if field in sample:
            raise _twice(label, key, field)
        if size == COMING:
            continue
        if size == LINK:
            raise _disorder(label, f'"{text(key)}.{field}" is a link to a member that is out of reach')
        sample[field] = payload


class MemberTable:
    """Where every field of a shard lies, from a scan of its headers.

    A damaged shard still has a table: it lists the whole samples before the damage, and `error` says what is wrong.
    """

    def __init__(self, scanner: Scanner) -> None:
        self.label = scanner.label
        self.error: ShardError | None = None
        self._packed: list[bytes] = []  # marshalled, the table is a sixth of the size and hidden from the collector
        keys: set[bytes] = set()
        runs, last, links = 0, None, False
        try:
            for members in scanner:
                if members:
                    self._packed.append(marshal.dumps(members))
                    found = [key for key, _ in groupby(map(_key_of, members))]
                    keys.update(found)
                    runs += len(found) - (found[0] == last)
                    last = found[-1]
                    links = links or LINK in map(_size_of, members)
        except ShardError as error:
            self.error = error
        self.skipped = scanner.skipped
        self.contiguous = True
        """Whether each sample is one range of the file, in order."""
        if links or runs != len(keys):
            self._regroup(scanner.others, links)

    def members(self) -> Iterator[Member]:
        return chain.from_iterable(map(marshal.loads, self._packed))

    def keys(self) -> list[str]:
        if self.error:
            raise self.error
        return [text(run[0][0]) for run in self._runs()]

    def ends(self) -> list[int]:
        """The offset at which each sample's last payload ends. Raises if the shard is not sound."""
        if self.error:
            raise self.error
        return [run[-1][2] + run[-1][3] for run in self._runs()]

    def samples(self, read_at: Callable[[int, int], bytes], url: str) -> Iterator[Sample]:
        """The samples, read with `read_at(size, offset)`."""
        sample: Sample = {}
        current = None
        buffer, base, end = b"", 0, 0
        ahead = _READ if self.contiguous else 0
        for key, field, offset, size, mark in self.members():
            if key != current:
                if sample:
                    yield sample
                current = key
                if not key:
                    sample = {}
                    continue
                sample = {"__key__": key.decode("utf-8", "surrogateescape"), "__url__": url}
            if field in sample:
                raise _twice(self.label, key, field)
            if base <= offset and offset + size <= end:
                data = buffer[offset - base : offset - base + size]
                sample[field] = marked_value(data, mark, self.label, key, field) if mark else data
                continue
            # Reading ahead pays only among small fields: a large one would be copied twice.
            small = size < 16384 and offset - end < 16384
            buffer = read_at(max(size, ahead) if small else size, offset)
            base, end = offset, offset + len(buffer)
            if len(buffer) < size:
                raise ShardError(f"{self.label} was truncated while it was being read. Fetch or write it again.")
            sample[field] = marked_value(buffer[:size], mark, self.label, key, field) if mark else buffer[:size]
        if self.error:
            raise self.error  # the last sample may have had more fields
        if sample:
            yield sample

    def _runs(self) -> Iterator[list[Member]]:
        for key, group in groupby(self.members(), _key_of):
            if key:
                run = list(group)
                if len({member[1] for member in run}) < len(run):
                    fields = [member[1] for member in run]
                    raise _twice(self.label, key, max(fields, key=fields.count))
                yield run

    def _regroup(self, others: dict[bytes, tuple[int, int]], links: bool) -> None:
        samples: list[list[Member]] = []
        latest: dict[bytes, list[Member]] = {}
        for run in self._runs():
            earlier = latest.get(run[0][0])
            if earlier is not None and {member[1] for member in earlier}.isdisjoint(member[1] for member in run):
                earlier += run
                self.contiguous = False
            else:
                latest[run[0][0]] = run
                samples.append(run)
        if self.contiguous and not links:
            return
        if self.error:
            raise self.error  # any sample may have had a field beyond the damage
        self.contiguous = False
        resolve = _Links(self.label, self.members() if links else (), others).resolve
        self._packed = [marshal.dumps([*map(resolve, sample), _BOUNDARY]) for sample in samples]


class _Links:
    """Follows links to the members that hold the data."""

    def __init__(self, label: str, members: Iterable[Member], others: dict[bytes, tuple[int, int]]) -> None:
        self._label, self._others = label, others
        self._named: dict[tuple[bytes, str], list[Member]] = {}
        for member in members:
            self._named.setdefault(member[:2], []).append(member)

    def resolve(self, member: Member) -> Member:
        found = member
        for _ in range(40):
            if found[3] != LINK:
                return (*member[:2], *found[2:])
            target = _target(found)
            if target in self._others:
                return (*member[:2], *self._others[target], None)
            candidates = self._named.get(split_name(target) or (b"", ""))
            if not candidates:
                break
            before = [candidate for candidate in candidates if candidate[2] < found[2]]
            found = before[-1] if before else candidates[0]
        raise ShardError(
            f'{self._label} has a link "{text(member[0])}.{member[1]}" to "{text(member[4][1])}", which leads outside '
            "the archive or nowhere. Pack it again with `tar --dereference`."
        )


def _target(link: Member) -> bytes:
    symbolic, name = link[4]
    return drop_dot_slash(posixpath.normpath(posixpath.join(posixpath.dirname(link[0]), name)) if symbolic else name)


def _resolve_recent_links(batches: Iterable[list[Member]]) -> Iterator[list[Member]]:
    recent: deque[list[Member]] = deque()
    for members in filter(None, batches):
        while recent and members[0][2] - recent[0][-1][2] > _RECENT_BYTES:
            recent.popleft()
        recent.append(members)
        if LINK in map(_size_of, members):
            for at, link in enumerate(members):
                if link[3] == LINK:
                    name = split_name(_target(link))
                    for member in chain.from_iterable(recent):
                        if member[:2] == name and member[3] not in (LINK, COMING) and member[2] < link[2]:
                            members[at] = (*link[:3], *member[3:])
        yield members


def _twice(label: str, key: bytes, field: str) -> ShardError:
    return ShardError(
        f'{label} holds "{text(key)}.{field}" twice in a row, so it is unclear which one belongs to the sample. '
        "Pack it again without the duplicate."
    )


def _disorder(label: str, what: str) -> DisorderError:
    return DisorderError(
        f"{label} can be read only once, and {what}. Pipe it through `shardmr sort`, save it as a file, "
        "or pack it with `tar --sort=name --hard-dereference`."
    )
