"""The child process of a pool, and the messages between it and its parent."""

import gc
import importlib
import io
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from shardmr.common import spans
from shardmr.common.errors import ChildError
from shardmr.ops.failures import Caught
from shardmr.processes.spawn import YOUNG_OBJECTS, die_with

_SMALL_BYTES = 2**15


class Note(NamedTuple):
    """A message from a child that is not yet its reply."""

    values: tuple[Any, ...]


class Loan(NamedTuple):
    """The segment of shared memory for a call's result. If it `is_new` to the child, its descriptor follows."""

    number: int
    is_new: bool
    retired: list[int]
    """Segments that the parent has closed."""


_parent: list[socket.socket] = []
_sending = threading.Lock()


def is_child() -> bool:
    return bool(_parent)


def notify(*values: Any) -> None:
    """From a child: tell the parent something, in the middle of a call."""
    sys.stdout.flush()
    with _sending:
        send(_parent[0], encode(Note(values)))


def listen() -> Any:
    """From a child: the next thing that the parent tells it, in the middle of a call."""
    return decode(receive(_parent[0]))


def encode(value: Any) -> list[Any]:
    """A message's parts. Large arrays are sent from their own memory, without a copy."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        return [cloudpickle.dumps(value, 5, buffers.append), *(buffer.raw() for buffer in buffers)]
    except (RecursionError, pickle.PicklingError) as error:
        if isinstance(error.__cause__ or error, RecursionError):
            raise ChildError(
                "It is nested too deeply to go to another process. Flatten it, or keep it as bytes."
            ) from None
        raise


def send(connection: socket.socket, parts: list[Any]) -> None:
    """The sizes, the small parts together, and then the others. Each call on a socket costs a turn at the GIL."""
    small = [part for part in parts if len(part) < _SMALL_BYTES]
    sizes = struct.pack(f"<{len(parts) + 2}Q", len(parts), sum(map(len, small)), *map(len, parts))
    connection.sendall(b"".join([sizes, *small]))
    for part in parts:
        if len(part) >= _SMALL_BYTES:
            connection.sendall(part)


def receive(connection: socket.socket) -> list[Any]:
    """A message's parts. Raises EOFError if the other side has gone."""
    count, small_bytes = struct.unpack("<QQ", _exactly(connection, 16))
    small = io.BytesIO(_exactly(connection, 8 * count + small_bytes))
    sizes = struct.unpack(f"<{count}Q", small.read(8 * count))
    return [bytearray(small.read(size)) if size < _SMALL_BYTES else _exactly(connection, size) for size in sizes]


def decode(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class Shared(NamedTuple):
    """A reply that has arrays in shared memory: its pickle, and for each buffer an offset and a size, or the bytes."""

    data: bytes
    buffers: list[Any]

    def decode(self, segment: Any) -> Any:
        return decode(
            [self.data, *(segment[part[0] : sum(part)] if type(part) is tuple else part for part in self.buffers)]
        )


def _accept(loan: Loan, connection: socket.socket) -> Any:
    from shardmr.processes.shared_memory import arena

    arena.forget(loan.retired)
    arena.start(loan.number, socket.recv_fds(connection, 1, 1)[1][0] if loan.is_new else None)
    return arena


def _through(arena: Any, reply: list[Any]) -> list[Any]:
    data, *buffers = reply
    places = [
        pickle.PickleBuffer(each) if (at := arena.offset_of(each)) is None else (at, len(each)) for each in buffers
    ]
    return encode(Shared(data, places))


def _exactly(connection: socket.socket, size: int) -> Any:
    # NumPy asks for huge pages and clears nothing, which halves the cost of receiving a batch.
    numpy = sys.modules.get("numpy") if size > 2**20 else None
    data = numpy.empty(size, "u1") if hasattr(numpy, "ndarray") and numpy else bytearray(size)
    rest = memoryview(data)
    while rest:
        got = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if not got:
            raise EOFError
        rest = rest[got:]
    return data


def main(arguments: list[Any], descriptor: int) -> None:
    """The first message is a pickled function that makes the function to call on each later one."""
    parent, preload = arguments
    die_with(parent)
    gc.set_threshold(YOUNG_OBJECTS)
    if preload:
        importlib.import_module(preload)
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    _parent.append(connection)
    fn: Callable[[Any], Any] | None = None
    arena = None
    while True:
        try:
            parts = receive(connection)
        except (EOFError, ConnectionError):
            return
        try:
            item, is_profiled, loan = decode(parts)
            parts = []
            arena = loan and _accept(loan, connection)
            with spans.collecting(is_profiled) as recorded:
                if fn is None:
                    fn, result = item.open()(), None
                else:
                    result = fn(item)
            item = None
            reply = encode((result, None, recorded))
            reply = _through(arena, reply) if arena else reply
        except Exception as error:
            reply = encode((None, Caught.of(error), []))
        if arena:
            arena.start(None, None)
        sys.stdout.flush()  # children are killed, not asked to leave
        with _sending, suppress(ConnectionError):  # the parent has gone, as the next receive finds
            send(connection, reply)
        parts = item = reply = result = []
