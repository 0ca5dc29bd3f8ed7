"""Runs users' `async def` functions. One event loop serves a whole process, so their clients can keep connections open."""

import asyncio
import concurrent.futures
import functools
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from shardmr.common.errors import BlockedError, JobError, SampleError, with_cause
from shardmr.common.threads import is_abandoned
from shardmr.ops.base import EVENT_LOOP

Reply = concurrent.futures.Future[tuple[Any, BaseException | None]]
_STARTING = threading.Lock()
_CLOSING_SECONDS = 2
_LEAST_PATIENCE_SECONDS, _TIMEOUT_STEPS = 10, 8


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # of a task, which has it as its result
                loop.run_forever()

    threading.Thread(target=run, name=EVENT_LOOP, daemon=True).start()
    return loop


def started(call: Coroutine[Any, Any, Any]) -> Reply:
    async def caught() -> tuple[Any, BaseException | None]:
        try:
            return await call, None
        except (Exception, SystemExit) as error:
            return None, error

    with _STARTING:
        loop = _loop_of(os.getpid())
    return asyncio.run_coroutine_threadsafe(caught(), loop)


def result_of(reply: Reply, timeout: float | None = None) -> Any:
    """If the call has a `timeout`, it is an error that the event loop stands still for much longer."""
    patience, answered = timeout and max(2 * timeout, _LEAST_PATIENCE_SECONDS), [time.monotonic()]
    try:
        while not is_abandoned():
            if patience and (silent := time.monotonic() - answered[-1]) > patience / 4:
                _loop_of(os.getpid()).call_soon_threadsafe(lambda: answered.append(time.monotonic()))
                if silent > 1.25 * patience:
                    raise BlockedError(
                        f"An async function has blocked its event loop for over {patience:g} s, so no timeout can stop it. "
                        "Await its slow calls, or run them with asyncio.to_thread."
                    )
            with suppress(concurrent.futures.TimeoutError):
                value, error = reply.result(0.2)
                break
        else:
            raise JobError("The loop has ended.")
    finally:
        reply.cancel()
    if error:
        raise error
    return value


def awaited(call: Coroutine[Any, Any, Any]) -> Any:
    return result_of(started(call))


def blocking(fn: Callable[..., Any]) -> Callable[..., Any]:
    """An `async def` as a plain function. If it yields, that gives a list."""

    async def call(*arguments: Any) -> Any:
        made = fn(*arguments)
        return [own async for own in made] if inspect.isasyncgen(made) else await made

    return lambda *arguments: awaited(call(*arguments))


def constructed(make: Callable[[], Any], owner: object) -> Any:
    """An instance that is made within the event loop. If it works with `async with`, that lasts as long as its owner."""

    async def enter() -> Any:
        if hasattr(instance := make(), "__aenter__"):
            await instance.__aenter__()
            weakref.finalize(owner, _leave, instance, os.getpid())
        return instance

    return awaited(enter())


def _leave(instance: Any, process: int) -> None:
    if process == os.getpid():
        reply = asyncio.run_coroutine_threadsafe(instance.__aexit__(None, None, None), _loop_of(process))
        concurrent.futures.wait([reply], 0 if threading.current_thread().name == EVENT_LOOP else _CLOSING_SECONDS)


def limited(fn: Callable[[Any], Any], calls: int, timeout: float | None) -> Callable[[Any], Reply]:
    """What starts a call of `fn`. So many run at once, and the time that one waits for its turn does not count."""
    turns = asyncio.Semaphore(calls)

    async def call(sample: Any) -> Any:
        async with turns:
            if timeout is None:
                return await fn(sample)
            task = asyncio.ensure_future(fn(sample))
            try:
                for _ in range(_TIMEOUT_STEPS):  # so that the time in which another call blocks the loop counts as one
                    if (await asyncio.wait([task], timeout=timeout / _TIMEOUT_STEPS))[0]:
                        return task.result()
            finally:
                task.cancel()
            raise with_cause(
                SampleError(f"It took more than {timeout:g} s. Raise timeout=, or lower num_parallel_calls."), "timeout"
            )

    return lambda sample: started(call(sample))
