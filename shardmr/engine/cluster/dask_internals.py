"""Everything that shardmr takes from Dask beyond its public API. After an upgrade of Dask, look here first."""

import sys
from collections.abc import Callable, Iterator
from typing import Any


def add_request_handler(scheduler: Any, name: str, handle: Callable[..., Any]) -> None:
    """Clients then call it as `client.scheduler.NAME`, over the cluster's own connection and TLS."""
    scheduler.handlers[name] = handle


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
    """A way to ask whether this thread's task was cancelled, and its worker's memory limit and GPUs."""
    task, gpus = worker.state.tasks.get(worker.get_current_task()), int(worker.state.total_resources.get("GPU", 0))
    return lambda: task is not None and task.state == "cancelled", worker.memory_manager.memory_limit, gpus


def is_in_task() -> bool:
    worker = sys.modules.get("distributed.worker")
    return worker is not None and hasattr(worker.thread_state, "execution_state")
