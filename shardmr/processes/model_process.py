"""One copy of a model in a child process, with the queue of batches that wait for it.

Samples are opaque bytes on the parent's side. In the child, one thread makes the next batch ready and another sends the
last results, so that the main thread does little but call the model.
"""

import functools
import logging
import os
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle

from shardmr.common.errors import ChildError, ChildTimeoutError, JobError
from shardmr.common.threads import Background, Concurrency, bounded_map
from shardmr.formats.kinds import list_tags, restore_tags
from shardmr.ops.failures import Caught, Raised
from shardmr.ops.per_sample import MapBatches
from shardmr.processes import child
from shardmr.processes.pickling import Pickled
from shardmr.processes.pool import Child

_BATCHES_IN_CHILD = 4  # one arriving, one ready, one running and one leaving
_FILL_SECONDS = 1.0


@dataclass(frozen=True)
class Model:
    """A `map_batches` that runs apart from its tasks. Only the model's own process opens the user's code."""

    make: Pickled[Any]
    id: str
    label: str
    batch_size: int
    gpus: float
    across_shards: bool
    timeout: float | None
    """For each sample of a batch."""

    @classmethod
    def of(cls, op: MapBatches, timeout: float | None) -> "Model":
        make = Pickled(functools.partial(_load, op))
        return cls(make, make.token, str(op), op.batch_size, op.gpus, op.across_shards, timeout)

    def without_code(self) -> "Model":
        return replace(self, make=Pickled(None))


def pack(samples: list[Any]) -> bytes:
    return cloudpickle.dumps((samples, list_tags(samples)), 5)


def unpack(data: Any) -> list[Any]:
    return restore_tags(*pickle.loads(data))


class Answer(NamedTuple):
    parts: Sequence[Any] = ()
    """The results, packed, in one piece for each batch that the samples were in."""
    caught: Caught | None = None


@dataclass(eq=False)
class _Request:
    data: Any
    count: int
    answer: Future[Answer | None] = field(default_factory=Future)
    taken: int = 0
    parts: list[Any] = field(default_factory=list)


@dataclass(eq=False)
class _Batch:
    pieces: list[tuple[_Request, int, int]]
    is_suspect: bool = False
    """Whether it was in a child that died. Then it runs alone, and another death is its fault."""


class ModelProcess:
    """One thread calls `serve`, and any may `submit`."""

    def __init__(self, model: Model, environment: Mapping[str, str]) -> None:
        self.model, self._environment, self.is_ready = model, environment, False
        self._changed = threading.Condition()
        self._alone: deque[_Batch] = deque()
        self._mixing: deque[_Request] = deque()
        self._sent: deque[_Batch] = deque()
        self._child: Child | None = None
        self._arrived = self._began = 0.0
        self._is_closed = self._is_leaving = False
        gpus = environment.get("CUDA_VISIBLE_DEVICES")
        self.where = f"GPU {gpus} of {socket.gethostname()}" if gpus else socket.gethostname()

    def submit(self, data: Any, count: int, may_mix: bool) -> Future[Answer | None]:
        """Queue packed samples. The answer is None if this copy ends first."""
        request = _Request(data, count)
        request.answer.set_running_or_notify_cancel()
        with self._changed:
            if self._is_closed:
                request.answer.set_result(None)
            elif may_mix:
                self._mixing.append(request)
                self._arrived = time.monotonic()
            else:
                self._alone.append(_Batch([(request, 0, count)]))
            self._changed.notify_all()
        return request.answer

    def serve(self, check: Callable[[], None], on_ready: Callable[[], None], warn: Callable[[str], None]) -> None:
        """Load the model, again after a crash, and run batches until `check` raises."""
        try:
            while True:
                process = self._loaded(check)

                def hear(*reply: Any, process: Child = process) -> None:
                    if reply:
                        return warn(*reply) if len(reply) == 1 else self._hear(*reply)
                    self._child, self.is_ready = process, True  # now it listens
                    threading.Thread(target=self._feed, args=[process], name="shardmr-model", daemon=True).start()
                    on_ready()

                try:
                    process.call(None, check=functools.partial(self._watch, check), hear=hear)
                except ChildError as error:
                    self._note_death(error)
                except Raised as raised:
                    raised.caught.reraise(self.model.label)
                finally:
                    process.kill()
        finally:
            with self._changed:
                self._is_closed, self._child = True, None
                waiting = [piece[0] for batch in (*self._sent, *self._alone) for piece in batch.pieces]
                for request in (*waiting, *self._mixing):
                    _answer(request, None)
                self._changed.notify_all()

    def _loaded(self, check: Callable[[], None]) -> Child:
        for is_last in (False, True):
            process = Child(environment=self._environment)
            try:
                process.call(self.model.make, check=check)
                return process
            except BaseException as error:
                process.kill()
                if isinstance(error, Raised) or (isinstance(error, ChildError) and is_last):
                    caught = error.caught if isinstance(error, Raised) else Caught.of(error)
                    raise JobError(
                        f"{self.model.label} could not be set up: {caught.summary}\nThat was on {self.where}. The model is "
                        "loaded on the workers that run it, which need its packages, its files and enough memory."
                    ) from caught.exception()
                if not isinstance(error, ChildError):
                    raise
        raise AssertionError

    def _feed(self, process: Child) -> None:
        while True:
            with self._changed:
                while self._child is process and not (batch := self._next_batch()):
                    self._changed.wait(_FILL_SECONDS / 10 if self._mixing else None)
                if self._child is not process or not batch:
                    return
                self._began = self._began if self._sent else time.monotonic()
                self._sent.append(batch)
            with suppress(OSError):  # the thread that serves finds out
                process.tell([(pickle.PickleBuffer(request.data), low, high) for request, low, high in batch.pieces])
            batch = None

    def _next_batch(self) -> _Batch | None:
        is_careful = any(queue[0].is_suspect for queue in (self._sent, self._alone) if queue)
        if len(self._sent) >= (1 if is_careful else _BATCHES_IN_CHILD):
            return None
        if self._alone:
            return self._alone.popleft()
        room, waiting = self.model.batch_size, sum(request.count - request.taken for request in self._mixing)
        if not waiting or (waiting < room and (self._sent or time.monotonic() - self._arrived < _FILL_SECONDS)):
            return None
        pieces = []
        while room and self._mixing:
            request = self._mixing[0]
            low, request.taken = request.taken, min(request.taken + room, request.count)
            pieces.append((request, low, request.taken))
            room -= request.taken - low
            if request.taken == request.count:
                self._mixing.popleft()
        return _Batch(pieces)

    def _hear(self, parts: Sequence[Any], caught: Caught | None) -> None:
        if caught and is_cuda_error(caught):
            caught, self._is_leaving = replace(caught, summary=f"On {self.where}: {caught.summary}"), True
        with self._changed:
            batch, self._began = self._sent.popleft(), time.monotonic()
            for at, (request, _, high) in enumerate(batch.pieces):
                request.parts += parts[at : at + 1]
                if caught or high == request.count:
                    _answer(request, Answer(request.parts, caught))
            self._changed.notify_all()

    def _watch(self, check: Callable[[], None]) -> None:
        check()
        with self._changed:
            count = sum(high - low for _, low, high in self._sent[0].pieces) if self._sent else 0
            if count and self.model.timeout and time.monotonic() - self._began > self.model.timeout * count:
                raise ChildTimeoutError(f"It timed out: it ran past the timeout of {self.model.timeout * count:g} s.")

    def _note_death(self, error: ChildError) -> None:
        with self._changed:
            has_crashed = not self._is_leaving
            if has_crashed and self._sent and (self._sent[0].is_suspect or isinstance(error, ChildTimeoutError)):
                self._hear((), Caught.of(error.with_traceback(None)))
            while self._sent:
                batch = self._sent.pop()
                self._alone.appendleft(_Batch(batch.pieces, batch.is_suspect or has_crashed))
            self._child, self._is_leaving = None, False
            self._changed.notify_all()


def is_cuda_error(caught: Caught) -> bool:
    """After one, every later call in the same process would fail too. A sample may be the cause, or the GPU."""
    return "CUDA error" in caught.summary


class _ToParent(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        child.notify(record.getMessage())


def _answer(request: _Request, answer: Answer | None) -> None:
    if not request.answer.done():
        request.answer.set_result(answer)


def _load(op: MapBatches) -> Callable[[None], None]:
    return functools.partial(_run_batches, op.batch_function())


def _run_batches(fn: Any, _: None) -> None:
    """In the child, for as long as it lives."""

    def messages() -> Iterator[Any]:
        with suppress(EOFError, OSError):
            while True:
                yield child.listen()

    def prepare(pieces: list[tuple[Any, int, int]]) -> tuple[list[int], list[Any], Any, Caught | None]:
        try:
            samples = [sample for data, low, high in pieces for sample in unpack(data)[low:high]]
            return [high - low for _, low, high in pieces], samples, fn.batch_of(samples), None
        except Exception as error:
            return [], [], None, Caught.of(error)

    def reply(counts: list[int], results: list[Any], caught: Caught | None) -> None:
        parts = []
        try:
            for count in counts[:-1]:
                parts.append(pack(results[:count]))
                del results[:count]
            parts.append(pack(results))
        except Exception as error:
            caught = Caught.of(error)
        child.notify([] if caught else list(map(pickle.PickleBuffer, parts)), caught)
        if caught and is_cuda_error(caught):
            os._exit(1)

    child.notify()
    (logger := logging.getLogger("shardmr")).addHandler(_ToParent(logging.WARNING))
    logger.propagate = False
    with Background(1) as sender:
        for counts, samples, batch, caught in bounded_map(prepare, messages(), Concurrency(1, 2)):
            results: list[Any] = []
            try:
                results = [] if caught else fn(samples, batch)
            except (Exception, SystemExit) as error:
                (caught := Caught.of(error)).release_frames()
            sent = sender.submit(functools.partial(reply, counts, results, caught))
            if caught and is_cuda_error(caught):
                sent.result()
