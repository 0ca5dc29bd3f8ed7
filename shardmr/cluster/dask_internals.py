"""Everything that shardmr takes from Dask beyond its public API. After an upgrade of Dask, look here first."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from shardmr.common.access import PageGuard


def add_request_handler(server: Any, name: str, handle: Callable[..., Any]) -> None:
    """A scheduler or a worker then answers such requests, over the cluster's own connections and TLS."""
    server.handlers[name] = handle


@asynccontextmanager
async def connection(worker: Any, address: str) -> AsyncIterator[Any]:
    """One of a worker's pooled connections to another."""
    comm = await worker.rpc.connect(address)
    try:
        yield comm
    except BaseException:
        comm.abort()
        raise
    finally:
        worker.rpc.reuse(address, comm)


def add_page(scheduler: Any, route: tuple[str, type, dict[str, Any]]) -> None:
    scheduler.http_application.add_handlers(".*", [route])


def link_page(scheduler: Any, name: str) -> None:
    """Put a page in the dashboard's navigation bar, if the dashboard is loaded."""
    if variables := getattr(sys.modules.get("distributed.dashboard.scheduler"), "template_variables", None):
        links = variables(scheduler)["pages"]  # memoized, and shared by all pages
        links += [name] * (name not in links)


def load_dashboard_on_first_visit(scheduler: Any, then: Callable[[Any], None]) -> None:
    """Bokeh takes longer to import than the rest of the cluster takes to start, and most jobs go unwatched."""
    application = scheduler.http_application

    def find_handler(request: Any, **options: Any) -> Any:
        if request.path.startswith(("/shardmr", "/metrics")):
            return type(application).find_handler(application, request, **options)
        from distributed.dashboard.scheduler import connect

        del application.find_handler
        connect(application, scheduler.http_server, scheduler, prefix="")
        then(scheduler)
        return application.find_handler(request, **options)

    application.find_handler = find_handler


def dashboard_address(scheduler: Any) -> tuple[str, int]:
    return scheduler.http_server.address, scheduler.http_server.port


def with_token(task: Any, token: str) -> Any:
    """Otherwise Dask hashes each task's arguments to name the graph, which takes as long as sending them does."""
    with suppress(AttributeError):
        task._token = token
    return task


def dashboard_prefix(scheduler: Any) -> str:
    """That of `--dashboard-prefix`, which a client's `dashboard_link` lacks."""
    return next(filter(None, (getattr(own, "prefix", "") for own in scheduler.http_application.applications)), "")


def guard_pages(scheduler: Any, guard: PageGuard) -> None:
    """Have the guard see every request to the scheduler's web server first, whichever application would answer it."""
    from tornado.routing import Router
    from tornado.web import RequestHandler

    application = scheduler.http_application

    class Refusal(RequestHandler):
        def initialize(self, why: str) -> None:
            self._why = why

        def prepare(self) -> None:
            self.set_status(403)
            self.set_header("Content-Type", "text/plain")
            self.finish(self._why)

    class Guarded(Router):
        def find_handler(self, request: Any, **options: Any) -> Any:
            refusal, cookie = guard.admit(request.uri, request.headers)
            if refusal:
                return application.get_handler_delegate(request, Refusal, {"why": refusal})
            if cookie:
                write_headers = request.connection.write_headers

                def with_cookie(start_line: Any, headers: Any, *rest: Any) -> Any:
                    headers.add("Set-Cookie", cookie)
                    return write_headers(start_line, headers, *rest)

                request.connection.write_headers = with_cookie
            return application.find_handler(request, **options)

    scheduler.http_server.request_callback = Guarded()


def close_worker_pages(worker: Any) -> None:
    """Every worker serves its metrics and more to anyone, and has no setting against that."""
    worker.http_server.stop()


async def close_pages_of_all_workers(scheduler: Any) -> None:
    """Also of those that join later."""
    import cloudpickle
    from distributed import WorkerPlugin

    class ClosePages(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            close_worker_pages(worker)

    await scheduler.register_worker_plugin(
        None, cloudpickle.dumps(ClosePages()), "shardmr-close-pages", idempotent=True
    )


def token_of(scheduler: Any) -> str | None:
    """What the scheduler's dashboard asks for, if it is guarded."""
    return scheduler.handlers.get("shardmr_token", lambda: None)()


def running_tasks(scheduler: Any) -> Iterator[tuple[str, float, str]]:
    """Each running task's key, its seconds so far, and its worker's name."""
    for worker in scheduler.workers.values():
        yield from ((str(task.key), seconds, str(worker.name)) for task, seconds in worker.executing.items())


def worker_states(scheduler: Any) -> Iterator[tuple[str, float]]:
    """Each worker's status and GPUs."""
    return ((worker.status.name, worker.resources.get("GPU", 0)) for worker in scheduler.workers.values())


def worker_infos(client: Any) -> dict[str, Any]:
    return client.sync(client.scheduler.identity, n_workers=-1)["workers"]


def current_task(worker: Any) -> tuple[Callable[[], bool], int | None, int]:
    """A way to ask whether this thread's task was cancelled, and its worker's memory limit and threads."""
    task, memory = worker.state.tasks.get(worker.get_current_task()), worker.memory_manager.memory_limit
    return lambda: task is not None and task.state == "cancelled", memory, worker.state.nthreads


def gpus_of(worker: Any) -> float:
    return worker.state.total_resources.get("GPU", 0)


def gpus_are_awaited(worker: Any, priority: int) -> bool:
    """Whether a task of this priority or a higher one waits for GPUs on the worker."""
    free = worker.state.available_resources.get("GPU", 0)
    with suppress(RuntimeError):  # the worker's own thread has just changed them
        return any(
            -task.priority[0] >= priority and task.resource_restrictions.get("GPU", 0) > free
            for task in worker.state.constrained
        )
    return False


def is_in_task() -> bool:
    worker = sys.modules.get("distributed.worker")
    return worker is not None and hasattr(worker.thread_state, "execution_state")


def ucx_listeners(cluster: Any) -> list[Any]:
    """To keep while a cluster closes. UCXX crashes if a worker connects just as its scheduler's listener is freed."""
    listeners = getattr(getattr(cluster, "scheduler", None), "listeners", None)  # no list if it is in another process
    return [getattr(own, "ucxx_server", None) for own in listeners] if isinstance(listeners, list) else []
