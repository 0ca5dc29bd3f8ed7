"""What the readers of all table formats share: the user's options, a file's bytes and lines, and a row."""

import codecs
import io
import json
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, ClassVar, NamedTuple

from shardmr.common.arguments import Fields, checked_count, checked_fields
from shardmr.common.errors import TableError, UsageError, changed_error
from shardmr.formats import compression
from shardmr.formats.codecs import kind_of
from shardmr.formats.kinds import Kind
from shardmr.sources import segments
from shardmr.storage.blobs import Blobs
from shardmr.storage.shard_reader import ReadContext, StoredShard

BLANK = " \t\r\n\f\v\xa0\ufeff\x1a"
KEY_COLUMNS = ("__key__", "key")
_START = 4096
_KEPT_IN_MEMORY = 16 * 2**20
_SEEKABLE = ("utf-8", "ascii", "iso8859", "cp125")  # each line of these can be encoded and decoded by itself


@dataclass(frozen=True)
class Dialect:
    """What the user said about a table, in place of what would be worked out."""

    key: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    names: tuple[str, ...] | None = None
    quoting: bool | str | None = None
    columns: tuple[str, ...] | None = None
    into: str | None = None
    files: tuple[tuple[str, str], ...] = ()
    """Each field, with the column that has its file."""
    roots: tuple[str, ...] = field(default=(), compare=False)
    """The folders that those files may lie in, besides the table's own."""
    segments: bool = True

    @property
    def key_columns(self) -> tuple[str, ...]:
        return (column_name(self.key),) if self.key else KEY_COLUMNS

    @property
    def optional(self) -> tuple[str, ...]:
        """The columns that select a stretch of a row's audio file, if it has them."""
        return segments.COLUMNS if self.segments and any(segments.is_audio(name) for name, _ in self.files) else ()

    @property
    def required(self) -> list[str]:
        """The columns that the options name."""
        return [*(self.key_columns if self.key else ()), *(self.columns or ()), *dict(self.files).values()]


class Row(NamedTuple):
    line: int
    """Where it starts, from 1. For Parquet and a JSON array, its number."""
    cells: dict[str, Any] | None
    """By column. None if the row cannot be read."""
    problem: str = ""
    raw: str = ""


class Span(NamedTuple):
    """Consecutive rows of a file."""

    first: int = 0
    """How many rows come before them."""
    rows: int | None = None
    """None stands for all the rest."""
    line: int = 1
    start: int = 0
    end: int | None = None
    """With `start`, their range of bytes, if the file can be entered there."""


def checked_dialect(
    dialect: Dialect, names: Fields | None, columns: Fields | None, files: Mapping[str, str] | None
) -> Dialect:
    """The dialect with the options that name columns, all checked."""

    def listed(option: str, given: Fields | None) -> tuple[str, ...] | None:
        if given is None:
            return None
        found = checked_fields([given]) if isinstance(given, str) else tuple(given)
        if not found or not all(isinstance(name, str) for name in found):
            raise UsageError(f'{option}= must list names of columns, as in {option}=["txt", "url"].')
        if problem := repeated([column_name(name) for name in found if name]):
            raise UsageError(f"{option}={list(found)}: {problem}")
        return tuple(map(column_name, found))

    if not (dialect.quoting is None or isinstance(dialect.quoting, bool) or dialect.quoting == "shardmr"):
        raise UsageError(
            f'quoting={dialect.quoting!r} must be True, False, or "shardmr" for what `shardmr tsv` prints.'
        )
    if dialect.into is not None and not (isinstance(dialect.into, str) and kind_of(dialect.into) is Kind.DATA):
        raise UsageError(f'into={dialect.into!r} must name a field that holds JSON, such as "json" or "meta.json".')
    if files is not None and not (
        isinstance(files, Mapping) and all(name and isinstance(name, str) for name in (*files, *files.values()))
    ):
        raise UsageError('files= gives each field the column that names its file, as in files={"jpg": "path"}.')
    return replace(
        dialect,
        header_line=None if dialect.header_line is None else checked_count("header_line", dialect.header_line),
        names=listed("names", names),
        columns=listed("columns", columns),
        into=dialect.into and dialect.into.lower(),
        files=tuple((name.lower(), column_name(column)) for name, column in (files or {}).items()),
    )


def column_name(cell: str) -> str:
    return " ".join(cell.replace("\ufeff", "").split()).strip('"').lower()


def repeated(names: Sequence[str]) -> str:
    """What is wrong if two columns have one name."""
    if len(set(names)) == len(names):
        return ""
    return f'there are two columns "{Counter(names).most_common(1)[0][0]}". Rename one of them.'


class TableFile:
    """A table's file, which can be read several times. Call `close` at the end."""

    def __init__(self, stored: StoredShard, encoding: str | None, context: ReadContext) -> None:
        self.stored, self.label, self.context = stored, stored.location.label, context
        self.is_compressed = False
        self.will_reread = True
        """A stream is kept in a temporary file as it passes, until this is set to False."""
        self.tracked: Span | None = None
        """Set if this is one of a stream's many open files. Buffers are then small, and reading this span moves `place`."""
        self.place: tuple[int, int] | None = None
        """The next line's number and first byte."""
        self._stack = ExitStack()
        self._kept, self._stream = Blobs(_KEPT_IN_MEMORY), None
        if stored.is_once:
            self._stream = self._stack.enter_context(stored.chunks(ReadContext(check=context.check)))
        self._encoding = encoding

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def start(self) -> bytes:
        location, stat = self.stored.location, self.stored.stat
        if stat.ranges and stat.size and not self.stored.is_once:
            start = location.read(0, min(stat.size, _START), stat)
            if compression.by_content(start) is None:
                return start
        with closing(self.chunks()) as chunks:
            return next(compression.sniff(chunks)[1])[:_START]

    @cached_property
    def encoding(self) -> str:
        try:
            name = codecs.lookup(self._encoding or json.detect_encoding(self.start)).name
        except LookupError:
            raise TableError(f"There is no encoding {self._encoding!r} to read {self.label} with. Check it.") from None
        return name.removesuffix("-sig")  # readers drop the mark, which joined files have in their middle too

    @property
    def has_ranges(self) -> bool:
        """Whether any part of its content can be had without what precedes it."""
        stat = self.stored.stat
        return bool(self.start and stat.ranges and stat.size) and not (self.is_compressed or self.stored.is_once)

    @property
    def can_enter(self) -> bool:
        return self.has_ranges and self.encoding.startswith(_SEEKABLE)

    def chunks(self, counts: bool = False) -> Generator[bytes, None, None]:
        """The content, decompressed. One pass `counts` as progress."""
        with ExitStack() as stack:
            context = self.context if counts else ReadContext(check=self.context.check)
            stored = self._replayed(self._stream) if self._stream else stack.enter_context(self.stored.chunks(context))
            kind, rest = compression.sniff(stored)
            self.is_compressed = kind is not None
            for chunk in compression.decompress(rest, kind, self.label):
                self.context.check()
                yield chunk

    @contextmanager
    def lines(self, span: Span | None = None) -> Iterator[Iterator[str]]:
        """The lines from a span's first on, with their ends. Bytes that are not text become surrogates."""
        is_entered = span is not None and span.end is not None
        if span and is_entered:
            chunks = self.stored.location.chunks(span.start, span.end, self.stored.stat)
        else:
            chunks = self.chunks(counts=span == Span())
        stream = io.BufferedReader(_Stream(chunks), 2**16)
        with closing(chunks), io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="") as text:
            try:
                lines = text if is_entered or not span or span.line == 1 else islice(text, span.line - 1, None)
                yield self._tracking(lines, span) if span and span is self.tracked else lines
            except UnicodeError as error:
                raise TableError(f"{self.label} is not {self.encoding} text ({error}). Check encoding=.") from None

    def _tracking(self, lines: Iterator[str], span: Span) -> Iterator[str]:
        offset = span.start
        for number, line in enumerate(lines, span.line + 1):
            offset += (
                len(line) if line.isascii() or span.end is None else len(line.encode(self.encoding, "surrogateescape"))
            )
            self.place = number, offset
            yield line

    def located(self, spans: list[Span]) -> list[Span]:
        """The spans with their ranges of bytes, if the file can be entered there."""
        if not self.can_enter:
            return spans
        starts, line, offset = [], 1, 0
        with self.lines() as lines:
            for span in spans:
                passed = islice(lines, span.line - line)
                offset += sum(len(text.encode(self.encoding, "surrogateescape")) for text in passed)
                line = span.line
                starts.append(offset)
        ends = chain(starts[1:], [self.stored.stat.size])
        return [span._replace(start=start, end=end) for span, start, end in zip(spans, starts, ends, strict=True)]

    def not_text(self, text: str, line: int) -> str:
        """What is wrong if a row has bytes that are not text."""
        try:
            text.isascii() or text.encode()
        except UnicodeEncodeError as error:
            around = text[max(error.start - 20, 0) : error.start + 20].encode(errors="surrogateescape")
            return (
                f"it is not {self.encoding} text near line {line + text.count(chr(10), 0, error.start):,}: {around!r}. "
                'Save it as UTF-8, or name its encoding, as in encoding="cp1252".'
            )
        return ""

    def first_text(self, may_be_empty: bool = False) -> str:
        """Its start, after any blank lines."""
        if not (start := self.start.decode(self.encoding, "ignore").lstrip(BLANK)):
            with self.lines() as lines:
                start = next(filter(None, (line.lstrip(BLANK) for line in lines)), "")
        if not (start or may_be_empty):
            raise TableError(f"{self.label} is empty. Fetch or save it again.")
        return start

    def check_unchanged(self) -> None:
        is_checked = self.stored.stat.version and not self.stored.location.is_local  # by each reply
        if not (self.stored.is_once or is_checked) and self.stored.location.stat()[:2] != self.stored.stat[:2]:
            raise changed_error(self.label)

    def _replayed(self, stream: Iterator[bytes]) -> Iterator[bytes]:
        for at in count():
            chunk = self._kept[at] if at < len(self._kept) else next(stream, None)
            if chunk is None:
                return
            if at == len(self._kept) and self.will_reread:
                self._kept.append(chunk)
            yield chunk


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class Reader:
    """Reads one format. What it has worked out about a file holds for all its spans, and travels to their tasks."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]] = ()
    """Those for text that it takes, such as "encoding". Any other is an error."""
    counts_skipped = False
    """Whether it passes over lines that a job counts."""
    unit = "line"
    """What a row's place is called."""
    columns: Sequence[str] | None = None
    """None if only the rows can tell."""
    binary: Collection[str] = ()
    """The columns that may have bytes in them."""
    groups: Sequence[int] | None = None
    """The rows in each stretch that can be read by itself, if the file says."""

    @classmethod
    def reads(cls, file: TableFile, suffix: str) -> bool:
        """Whether a file has this format. `suffix` is that of any format, or "". Only then should the content decide."""
        return suffix in cls.suffixes

    @classmethod
    def open(cls, file: TableFile, dialect: Dialect, suffix: str) -> "Reader":
        return cls()

    def rows(self, file: TableFile, span: Span) -> Generator[Row, None, None]:
        """The rows from the span's first on. It may go on past the span's last."""
        raise NotImplementedError

    def starts(self, file: TableFile) -> Iterator[int]:
        """Each row's `line`."""
        return (row.line for row in self.rows(file, Span()))

    def spans(self, file: TableFile, size: int) -> list[Span]:
        """The file in spans of `size` rows."""
        lines, total = [], 0
        for total, line in enumerate(self.starts(file), 1):
            if (total - 1) % size == 0:
                lines.append(line)
        spans = [Span(at * size, min(size, total - at * size), line) for at, line in enumerate(lines)]
        return file.located(spans) if self.unit == "line" and len(spans) > 1 else spans
