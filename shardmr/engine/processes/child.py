"""The child process of a pool, and the messages between it and its parent."""

import pickle
import socket
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from shardmr import spans
from shardmr.engine.processes.spawn import die_with
from shardmr.ops.failures import Caught


class Note(NamedTuple):
    """A message from a child that is not yet its reply."""

    values: tuple[Any, ...]


_parent: list[socket.socket] = []
_sending = threading.Lock()


def notify(*values: Any) -> None:
    """From a child: tell the parent something, in the middle of a call."""
    with _sending:
        send(_parent[0], encode(Note(values)))


def encode(value: Any) -> list[Any]:
    """A message's parts. Large arrays are sent from their own memory, without a copy."""
    buffers: list[pickle.PickleBuffer] = []
    return [cloudpickle.dumps(value, 5, buffers.append), *(buffer.raw() for buffer in buffers)]


def send(connection: socket.socket, parts: list[Any]) -> None:
    connection.sendall(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket) -> list[Any]:
    """A message's parts. Raises EOFError if the other side has gone."""
    (count,) = struct.unpack("<Q", _exactly(connection, 8))
    return [_exactly(connection, size) for size in struct.unpack(f"<{count}Q", _exactly(connection, 8 * count))]


def decode(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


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


def main(parent: int, descriptor: int) -> None:
    """The first message is a pickled function that makes the function to call on each later one."""
    die_with(parent)
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    _parent.append(connection)
    fn: Callable[[Any], Any] | None = None
    while True:
        try:
            parts = receive(connection)
        except (EOFError, ConnectionError):
            return
        try:
            item, is_profiled = decode(parts)
            with spans.collecting(is_profiled) as recorded:
                if fn is None:
                    fn, result = item.open()(), None
                else:
                    result = fn(item)
            reply = encode((result, None, recorded))
        except Exception as error:
            reply = encode((None, Caught.of(error), []))
        sys.stdout.flush()  # children are killed, not asked to leave
        with _sending:
            send(connection, reply)
        parts = item = reply = result = []
