"""A pool of child processes that is bounded, notices a dead child, and leaves none behind."""

import os
import select
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shardmr.common import spans
from shardmr.common.errors import ChildError, ChildTimeoutError, JobError, ShardmrError
from shardmr.common.threads import Concurrency
from shardmr.ops.failures import Raised
from shardmr.processes import child
from shardmr.processes.pickling import Pickled
from shardmr.processes.spawn import end_process, start_process

if TYPE_CHECKING:
    from shardmr.processes.shared_memory import Segment, Segments

BYTES_PER_CHILD = 16 * 2**20
_SOCKET_BUFFER = 4 * 2**20
_WATCH_MILLISECONDS = 50


class Child:
    """One child process, for one thread at a time."""

    def __init__(
        self, memory: int | None = None, environment: Mapping[str, str] = {}, preload: str | None = None
    ) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs:
            for end in (self._connection, theirs):
                end.setblocking(True)
                with suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            self._process = start_process(child.__name__, [os.getpid(), preload], theirs.fileno(), environment)
        self._memory = memory
        self.segments: Segments | None = None
        self._lent: dict[int, weakref.ref[Segment]] = {}

    def call(
        self,
        item: Any,
        timeout: float | None = None,
        check: Callable[[], None] = lambda: None,
        hear: Callable[..., None] = lambda *values: None,
    ) -> Any:
        """The child's result. `hear` gets what it says on the way."""
        segment, shared = (self.segments and self.segments.borrow()) or (None, None)
        loan = self._loan_of(segment) if segment else None
        message = child.encode((item, spans.recording(), loan))
        while True:
            try:
                if message:
                    child.send(self._connection, message)
                    message = []
                    if segment and loan and loan.is_new:
                        socket.send_fds(self._connection, [b"!"], [segment.descriptor])
                self._await_reply(timeout, check)
                parts = child.receive(self._connection)
            except (EOFError, OSError):
                self.kill()
                raise ChildError(self._cause_of_death()) from None
            except BaseException:
                if segment:  # the child must stop writing to it before it is lent again
                    self.kill()
                raise
            reply = child.decode(parts)
            if not isinstance(reply, child.Note):
                break
            hear(*reply.values)
            check()
        if self.segments:
            places = [part for part in reply.buffers if type(part) is tuple] if isinstance(reply, child.Shared) else []
            self.segments.expect(sum(map(len, parts[1:])) + sum(size for _, size in places))
        result, caught, recorded = reply.decode(shared) if isinstance(reply, child.Shared) else reply
        spans.adopt(recorded)
        if caught:
            raise Raised(caught)
        return result

    def tell(self, value: Any) -> None:
        """From another thread, while a call is under way that listens."""
        child.send(self._connection, child.encode(value))

    def kill(self) -> None:
        end_process(self._process)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._connection.close()

    def _loan_of(self, segment: "Segment") -> child.Loan:
        retired = [number for number, lent in self._lent.items() if lent() is None]
        loan = child.Loan(segment.number, segment.number not in self._lent, retired)
        self._lent = {number: lent for number, lent in self._lent.items() if number not in retired}
        self._lent[segment.number] = weakref.ref(segment)
        return loan

    def _await_reply(self, timeout: float | None, check: Callable[[], None]) -> None:
        started, poll = time.monotonic(), select.poll()
        poll.register(self._connection, select.POLLIN)
        while not poll.poll(_WATCH_MILLISECONDS):
            check()
            if self._process.poll() is not None:  # something that it forked holds the socket open
                raise EOFError
            if timeout is not None and time.monotonic() - started > timeout:
                self.kill()
                raise ChildTimeoutError(f"It timed out: it ran past the timeout of {timeout:g} s.")
            if self._memory and self._resident() > self._memory:
                self.kill()
                raise ChildError(f"It ran out of memory: it used over the worker's {self._memory:,} bytes.")

    def _resident(self) -> int:
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def _cause_of_death(self) -> str:
        status = self._process.returncode
        if status >= 0:
            return f"Its process died: it exited with status {status}."
        hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return f"Its process died: it was killed by {name} ({signal.strsignal(-status)}){hint}."


class Pool:
    """Children that each call `make()` once, and then its result on items. Any thread may use the pool.

    A child is started when all are busy, so there are as many as threads have ever called at once, or `most`. With
    `segments`, results come through those.
    """

    def __init__(
        self,
        make: Pickled[Callable[[], Callable[[Any], Any]]],
        memory: int | None = None,
        segments: "Segments | None" = None,
    ) -> None:
        make.seal()
        self._make, self._memory, self._segments = make, memory, segments
        self.most: int | None = None
        self._calls = 0
        self._launched: list[Child] = []
        self._lock = threading.Condition(threading.Lock())
        self._idle: list[Child] = []
        self._all: set[Child] = set()
        self._closed = False
        self._owner = os.getpid()

    def call(self, item: Any, timeout: float | None = None, check: Callable[[], None] = lambda: None) -> Any:
        """The function's result. Raises `Raised` for its exception, and `ChildError` if the child is lost."""
        with self._lock:
            self._lock.wait_for(lambda: self.most is None or self._calls < self.most)
            self._calls += 1
            worker = self._idle.pop() if self._idle else None
        try:
            return self._call(worker or self._start(check), item, timeout, check)
        finally:
            with self._lock:
                self._calls -= 1
                self._lock.notify()

    def _call(self, worker: Child, item: Any, timeout: float | None, check: Callable[[], None]) -> Any:
        is_sound = False
        try:
            result = worker.call(item, timeout, check)
            is_sound = True
            return result
        except Raised:
            is_sound = True
            raise
        finally:
            self._give_back(worker, is_sound)

    def call_with_retry(self, item: Any, what: str, timeout: float | None, check: Callable[[], None]) -> Any:
        """`call`, once more if the child dies, which may have had nothing to do with the item. Errors name `what`."""
        try:
            try:
                return self.call(item, timeout, check)
            except ChildError as death:
                if isinstance(death, ChildTimeoutError):
                    raise
            return self.call(item, timeout, check)
        except Raised as raised:
            raised.caught.reraise(what)

    def launch(self, count: int, preload: str) -> None:
        """Start children before their first calls, so that they import this module while the caller does other work."""
        with self._lock:
            self._launched += [Child(self._memory, preload=preload) for _ in range(count)]
            self._all.update(self._launched)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            workers, self._all, self._idle, self._launched = self._all, set(), [], []
        for worker in workers if os.getpid() == self._owner else ():
            worker.kill()

    def _start(self, check: Callable[[], None]) -> Child:
        for is_last in (False, True):
            with self._lock:
                if self._closed:
                    raise JobError("The pool is closed.")
                worker = self._launched.pop() if self._launched else Child(self._memory)
                self._all.add(worker)
            try:
                worker.call(self._make, check=check)
                worker.segments = self._segments
                return worker
            except BaseException as error:
                self._give_back(worker, False)
                if isinstance(error, Raised):
                    error.caught.reraise("Setting up a child process")
                if not isinstance(error, ChildError):
                    raise
                if is_last:
                    raise ShardmrError(f"A child process could not load the function. {error}") from None
        raise AssertionError

    def _give_back(self, worker: Child, is_sound: bool) -> None:
        with self._lock:
            if is_sound and not self._closed:
                return self._idle.append(worker)
            self._all.discard(worker)
        worker.kill()


def pool_concurrency(size: int) -> Concurrency:
    """For a map that keeps `size` children busy, with a bounded number and weight of items waiting."""
    return Concurrency(size, 3 * size, size * BYTES_PER_CHILD)


def weigh(value: Any, depth: int = 3) -> int:
    """Roughly how many bytes a value holds."""
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return sum(weigh(part, depth - 1) for part in parts) if depth else 0
    if hasattr(value, "getbands"):
        return 4 * value.width * value.height
    size = getattr(value, "nbytes", 0)
    return size if isinstance(size, int) else 0
