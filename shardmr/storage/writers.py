"""Write shards by hand, one sample at a time."""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

from shardmr.common.arguments import checked_quality
from shardmr.common.errors import ShardmrError, UsageError
from shardmr.common.other_apis import explains_keywords
from shardmr.formats import compression
from shardmr.formats.tar.writer import Archive, Packed, pack
from shardmr.storage import patterns
from shardmr.storage.backends.pipes import StreamUpload
from shardmr.storage.location import Location, PathLike, PendingFile


class TarWriter:
    """Write samples to one shard.

    The shard appears under its name on `close`, whole. After an exception in the `with` block, nothing does. If
    the writer is never closed, its samples are kept in `NAME.unclosed`. Fields
    are encoded by their extensions, and the same samples give the same bytes. The name decides the compression.

        with shardmr.TarWriter("out.tar") as writer:
            writer.write({"__key__": "0001", "txt": "a caption", "cls": 3})
    """

    _is_durable = True
    _file: PendingFile | None = None

    @explains_keywords
    def __init__(
        self, url: PathLike | IO[bytes], *, quality: int = 90, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._quality = checked_quality(quality)
        if isinstance(url, str | os.PathLike):
            location = Location.of(url, storage_options)
            self._label = "stdout" if location.url == "-" else location.label
            kind = None if location.is_stream else compression.by_name(location.name)
            self._file = location.create(durable=self._is_durable)
        else:
            self._label, kind = "the stream", None
            self._file = PendingFile(Location("-"), StreamUpload(url))
        self._archive = Archive(self._file.write, kind, is_recorded=False)
        self._rescue = weakref.finalize(self, _keep_unclosed, self._file, self._archive, self._label, os.getpid())

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample. One that is refused leaves the shard as it was."""
        self._append(_pack(sample, self._quality, self._label))

    def close(self) -> None:
        """Finish the shard and publish it."""
        if self._file is not None:
            file, self._file = self._file, None
            self._rescue.detach()
            with file:
                self._archive.finish()
                file.publish()

    def abort(self) -> None:
        """Drop the shard."""
        if self._file is not None:
            file, self._file = self._file, None
            self._rescue.detach()
            file.discard()

    def __enter__(self) -> "TarWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.abort() if kind else self.close()

    def _append(self, packed: Packed) -> None:
        if self._file is None:
            raise UsageError(f'Cannot write "{packed[0]}": the writer of {self._label} is closed.')
        if refusal := self._archive.refusal(packed):
            raise type(refusal)(f"{self._label}: {refusal}")
        try:
            self._archive.extend([packed[2]])
        except BaseException:
            self.abort()  # part of the sample may be in the file
            raise


def _keep_unclosed(file: PendingFile, archive: Archive, label: str, owner: int) -> None:
    """Nothing says that the shard is complete, so it must not get its name. But its samples may be all that there is."""
    if os.getpid() != owner:
        return
    fate = "was not written"
    with file, suppress(ShardmrError):
        if not file.location.is_stream and archive.has_samples:
            archive.finish()
            file.publish_as(file.location.parent / f"{file.location.name}.unclosed")
            fate = f"is in {label}.unclosed, which you can rename if it is complete"
    warnings.warn(f"The TarWriter of {label} was never closed, so its shard {fate}.", stacklevel=1)


class StreamWriter(TarWriter):
    """Like other Unix tools, the stream commands do not wait for the disk."""

    _is_durable = False


class ShardWriter:
    """Write samples to numbered shards of at most `maxcount` samples and `maxsize` bytes on disk.

    A sample larger than `maxsize` gets a shard of its own. `post` is called with each published shard's name, and
    `shards` lists them. After an exception in the `with` block, earlier shards stay and the open one is dropped.

        with shardmr.ShardWriter("train-%06d.tar", maxcount=1000) as writer:
            for sample in samples:
                writer.write(sample)
    """

    shards: list[str]

    @explains_keywords
    def __init__(
        self,
        pattern: PathLike,
        maxcount: int = 100_000,
        maxsize: float = 1e9,
        *,
        post: Callable[[str], object] | None = None,
        start_shard: int = 0,
        quality: int = 90,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._pattern = os.fspath(pattern)
        if not patterns.is_numbered(self._pattern):
            raise UsageError(f"{Location.of(pattern)} has no place for a number. Put %06d or {{shard:06d}} in it.")
        if maxcount < 1 or maxsize <= 0:
            raise UsageError(f"maxcount={maxcount} and maxsize={maxsize} must both be positive.")
        self.shards = []
        self._maxcount, self._maxsize, self._post, self._start = maxcount, maxsize, post, start_shard
        self._quality, self._options = checked_quality(quality), storage_options
        self._writer: TarWriter | None = None
        self._count = 0
        self._name, self._label = patterns.numbered(self._pattern, start_shard), Location.of(pattern).label

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample, starting a new shard if it does not fit."""
        packed = _pack(sample, self._quality, self._label)
        if self._writer and not self._writer._archive.has_room(len(packed[2]), self._maxsize):
            self.close()
        if self._writer is None:
            self._writer = self._open(self._name)
        self._writer._append(packed)
        self._count += 1
        if self._count >= self._maxcount:
            self.close()

    def close(self) -> None:
        """Publish the open shard, if there is one."""
        if self._writer is not None:
            writer, self._writer = self._writer, None
            self._count = 0
            writer.close()
            self.shards.append(self._name)
            self._name = patterns.numbered(self._pattern, self._start + len(self.shards))
            if self._post:
                self._post(self.shards[-1])

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not kind:
            self.close()
        elif self._writer is not None:
            self._writer.abort()

    def _open(self, name: str) -> TarWriter:
        return TarWriter(name, storage_options=self._options)


def _pack(sample: Mapping[str, Any], quality: int, label: str) -> Packed:
    try:
        return pack(sample, quality)
    except ShardmrError as error:
        raise type(error)(f"{label}: {error}") from error.__cause__
