"""The op behind `Dataset.fetch`."""

import functools
import hashlib
import os
import string
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import field
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from shardmr.common.arguments import checked_count, checked_positive
from shardmr.common.errors import FieldError, JobError, UsageError, import_extra, with_cause
from shardmr.common.threads import is_abandoned
from shardmr.formats import codecs
from shardmr.formats.kinds import Kind
from shardmr.formats.names import is_meta
from shardmr.ops.base import Op, OpKind, Parallel
from shardmr.ops.columns import value_at
from shardmr.ops.fetch.content import check_content
from shardmr.ops.fetch.headers import Headers, check_headers
from shardmr.ops.fetch.proxies import checked_proxy
from shardmr.storage.backends.errors import scrub
from shardmr.storage.commits import FILTERED_BY

_MOST_CONCURRENCY = 4096
_HELD_A_CALL, _HELD_BYTES = 64, 128 * 2**20  # how far others may go on while one download is slow
_CHECKED_AHEAD = 10_000
_REPLY, _FORBIDDEN = "__reply__", "__forbidden__"
_END: Any = object()
_NO_CHECKSUM = "no MD5, SHA-1, SHA-256 or SHA-512 in hex"
_HASHES = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


class Fetch(Op, id="Fetch"):
    """The limits decide only which samples fail, so a retry may change them."""

    url: str
    to: str
    checksum: str | None
    honor_opt_outs: bool
    parallel: Parallel = field(compare=False)
    limits: Mapping[str, Any] = field(compare=False, repr=False)
    robots: bool = False
    _downloaders: dict[int, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    label = "fetch({url!r}, to={to!r})"
    downloads = True

    @classmethod
    def of(
        cls,
        url: str,
        to: str,
        checksum: str | None,
        honor_opt_outs: bool,
        robots: bool,
        concurrency: int,
        **limits: Any,
    ) -> "Fetch":
        if not all(isinstance(name, str) and name for name in (url, to, "-" if checksum is None else checksum)):
            raise UsageError('fetch takes names of fields, as in fetch("url", to="jpg", checksum="sha256").')
        if "://" in url or is_meta(to):
            raise UsageError(
                'fetch takes the name of the field with the URLs, and of a new one: fetch("url", to="jpg").'
            )
        if checked_count("concurrency", concurrency) > _MOST_CONCURRENCY:
            raise UsageError(f"concurrency={concurrency} is past the limit of {_MOST_CONCURRENCY:,}. Add workers.")
        for name, least in {"retries": 0, "per_host": 1, "max_redirects": 0}.items():
            checked_count(name, limits[name], least)
        for name in ("timeout", "max_bytes"):
            checked_positive(name, limits[name])
        check_headers(limits["headers"])
        import_extra("aiohttp", "http", "fetch")
        if limits["proxy"] not in (None, False):
            limits["proxy"] = checked_proxy(limits["proxy"])
        if robots:
            import_extra("protego", "http", "robots=True")
        parallel = Parallel(concurrency, has_stragglers=True)
        return cls(url, to.lower(), checksum, bool(honor_opt_outs), parallel, limits, bool(robots))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_downloaders": {}}

    def function(self) -> Callable[..., Any]:
        return functools.partial(self._fetched, self._downloader())

    def downloaded(self, samples: Iterator[Any]) -> Generator[Any, None, None]:
        """The samples in order, each with its download, for `function` to check. This spares a thread for each request."""
        held: deque[tuple[Any, Future[Any] | None, int]] = deque()
        sizes: dict[Future[Any] | None, int] = {}  # of the downloads that have ended
        ended: SimpleQueue[Future[Any]] = SimpleQueue()
        calls, running, size, is_waiting = self.parallel.calls, 0, 0, False
        samples = self._of_one_origin(samples)
        with self._downloader().opened() as start:
            try:
                while not is_abandoned():
                    while not ended.empty() or is_waiting:
                        with suppress(Empty):
                            done = ended.get(timeout=0.1)
                            sizes[done] = 0 if done.exception() else len(done.result() or b"")
                            running, size = running - 1, size + sizes[done]
                        is_waiting = False
                    is_ready = bool(held) and (held[0][1] is None or held[0][1] in sizes)
                    most = calls * (2 if is_ready else _HELD_A_CALL)
                    while running < calls and len(held) < most and (size < _HELD_BYTES or not held):
                        if (sample := next(samples, _END)) is _END:
                            break
                        held.append(entry := self._started(sample, start, ended))
                        running, size = running + bool(entry[1]), size + entry[2]
                    if not held:
                        return
                    if not (is_waiting := held[0][1] is not None and held[0][1] not in sizes):
                        sample, request, own = held.popleft()
                        size -= own + sizes.pop(request, 0)
                        yield {**sample, _REPLY: request.exception() or request.result()} if request else sample
                raise JobError("The loop has ended.")
            finally:
                for _, request, _ in held:
                    if request:
                        request.cancel()

    def _of_one_origin(self, samples: Iterator[Any]) -> Iterator[Any]:
        """If the headers need that, many rows are checked before the first request."""
        headers = self._downloader().settings.headers
        while headers.credential and (ahead := list(islice(samples, _CHECKED_AHEAD))):
            for sample in ahead:
                with suppress(FieldError):
                    headers.check(self.wanted(sample)[0])
            yield from ahead
        yield from samples

    def _started(
        self, sample: Any, start: Callable[[str], "Future[Any]"], ended: "SimpleQueue[Future[Any]]"
    ) -> tuple[Any, "Future[Any] | None", int]:
        """The sample, its request, and the bytes that it has already."""
        try:
            (request := start(self.wanted(sample)[0])).add_done_callback(ended.put)
        except FieldError:  # `function` raises it again
            return sample, None, 0
        return sample, request, sum(len(value) for value in sample.values() if isinstance(value, bytes))

    def _downloader(self) -> Any:
        import_extra("aiohttp", "http", "fetch")
        from shardmr.ops.fetch.downloader import Downloader, Settings

        limits = {**self.limits, "headers": Headers(self.limits["headers"])}
        downloader = Downloader(Settings(honor_opt_outs=self.honor_opt_outs, robots=self.robots, **limits))
        return self._downloaders.setdefault(os.getpid(), downloader)

    def wanted(self, sample: Any) -> tuple[str, str | None]:
        """The URL, and any checksum."""
        url = _text(sample, self.url, "no URL", "no URL")
        expected = self.checksum and _text(sample, self.checksum, "no checksum", _NO_CHECKSUM)
        if self.to in sample and self.to != self.url.lower():
            raise FieldError(f'The sample already has a field "{self.to}". Choose another with to=.')
        if expected and (len(expected) not in _HASHES or expected.strip(string.hexdigits)):
            words = f'Its "{self.checksum}" is {expected!r:.140}, which is {_NO_CHECKSUM}. Name another column.'
            raise with_cause(FieldError(words), "no checksum")
        return url, expected

    def _fetched(self, downloader: Any, sample: Any) -> Any:
        (url, expected), sample = self.wanted(sample), {**sample}
        downloader.settings.headers.check(url)
        if isinstance(data := sample.pop(_REPLY) if _REPLY in sample else downloader.get(url), Exception):
            raise data.with_traceback(None)
        if data is None:
            return {**sample, _FORBIDDEN: True}
        try:
            check_content(self.to, data)
            if expected and (found := hashlib.new(_HASHES[len(expected)], data).hexdigest()) != expected.lower():
                raise with_cause(
                    FieldError(f"its checksum is {found}, and the table has {expected}."), "checksum mismatch"
                )
        except FieldError as error:
            raise FieldError(f"{scrub(url)[:300]}: {error}") from error
        return {**sample, self.to: data}


class AllowedByRobots(Op, id="AllowedByRobots"):
    """Follows a `Fetch` that reads robots.txt."""

    kind = OpKind.FILTER
    label = "obeying robots.txt"
    tally = FILTERED_BY + "robots.txt"

    def function(self) -> Callable[..., Any]:
        return lambda sample: _FORBIDDEN not in sample


def _text(sample: Any, name: str, cause: str, mismatch: str) -> str:
    """A field, or else the column of that name among those that `from_table(into=)` has gathered."""
    holders = [own for own in sample if codecs.kind_of(own) is Kind.DATA] if isinstance(sample, Mapping) else []
    errors = []
    for path in (name, *(f"{holder}.{own}" for holder in holders for own in (name, name.lower()))):
        try:
            value = value_at(sample, path)
        except FieldError as error:
            errors.append(error)
            continue
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(text, str) and text.strip():
            return text.strip()
        is_empty = isinstance(text, str | None) or text != text
        advice = ". Fill it in, or filter the sample" if is_empty else f", which is {mismatch}. Name another column"
        raise with_cause(FieldError(f'Its "{name}" is {value!r:.60}{advice}.'), cause)
    raise with_cause(errors[0], cause)
