"""The client for shardmr's scheduler plugin. It lists and cancels jobs, submits scripts and sends a job's progress."""

import base64
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from shardmr.cluster import connect
from shardmr.cluster.scripts import PARENT_VARIABLE
from shardmr.cluster.workers import (
    TIMEOUT_VARIABLE,
    WAIT_SECONDS,
    check_scheduler,
    scheduler_request,
    worker_wait_seconds,
)
from shardmr.common.errors import JobError, UsageError
from shardmr.common.threads import repeating

_UPDATE_SECONDS = 0.5
_ANSWER_SECONDS = 60.0
_CODE_BYTES = 16 * 2**20
_IMPORT = re.compile(r"^\s*(?:from|import)\s+(\w+)", re.MULTILINE)
Snapshot = Callable[[], dict[str, Any]]
Hear = Callable[[dict[str, Any]], None]
"""Takes the answer to an update."""


class SchedulerClient:
    def __init__(self, client: Any, is_installed: bool = False) -> None:
        self.client = client
        if not is_installed:
            from shardmr.cluster import scheduler_plugin

            with scheduler_request(client):
                check_scheduler(client)
                client.run_on_scheduler(scheduler_plugin.install)

    def ask(self, verb: str, timeout: float = _ANSWER_SECONDS, **arguments: Any) -> Any:
        try:
            request = json.dumps([verb, arguments])
            with scheduler_request(self.client):
                answer = self.client.sync(self.client.scheduler.shardmr, request=request, callback_timeout=timeout)
            return json.loads(answer)
        except JobError:
            raise
        except Exception as error:
            raise JobError(f"The Dask scheduler could not do that: {type(error).__name__}: {error}") from None

    def dashboard_link(self) -> str | None:
        """With its token, if it asks for one."""
        with suppress(Exception):  # not every deployment can say
            if link := self.client.dashboard_link:
                if urlsplit(link).path == "/status":  # any other path is one that the user has set
                    link = f"{link.removesuffix('/status')}{self.ask('prefix')}/status"
                return f"{link}?token={token}" if (token := self.ask("token")) else link
        return None

    def find(self, id: str) -> dict[str, Any]:
        """The job or script that has this id, or whose id starts so."""
        found = [job for job in self.ask("jobs") if job["id"].startswith(id)]
        if len(found) != 1:
            raise UsageError(
                f"The cluster has {len(found) or 'no'} jobs with the id {id}. `shardmr jobs` lists those that it knows, "
                "and any job can be named by its output folder."
            )
        return found[0]

    def wait(self, id: str) -> dict[str, Any]:
        while (job := self.find(id))["state"] == "running":
            time.sleep(0.25)
        return job

    def writer(self, id: str) -> dict[str, Any]:
        """The job that has this id, or the latest of the script that has it."""
        while True:
            own = self.find(id)
            if jobs := [
                job for job in self.ask("jobs") if own["id"] in (job["id"], job.get("script")) and "files" in job
            ]:
                return jobs[-1]
            if own["state"] != "running" or own["kind"] not in ("script", "job"):
                raise JobError(
                    f"The {own['kind']} {id} is {own['state']}, and has written no shards. {own['error'] or ''}"
                )
            time.sleep(0.25)

    def submit(self, script: Path, arguments: list[str], worker_timeout: float | None) -> str:
        """The Python files and packages beside the script go with it."""
        script = script.resolve()  # as Python does, to find what it may import
        files = {str(path.relative_to(script.parent)): path.read_bytes() for path in _code_of(script)}
        if sum(map(len, files.values())) > _CODE_BYTES:
            raise UsageError(
                f"The Python files in {script.parent} exceed {_CODE_BYTES:,} bytes. Give the script a folder of its own."
            )
        encoded = {name: base64.b64encode(data).decode() for name, data in files.items()}
        # The script knows only an address, and not that a batch queue is behind it.
        seconds = worker_wait_seconds(self.client, worker_timeout)
        is_usual = worker_timeout is None and seconds == WAIT_SECONDS
        settings = {} if is_usual else {TIMEOUT_VARIABLE: str(seconds)}
        return self.ask(
            "submit", name=script.name, files=encoded, arguments=arguments, cwd=os.getcwd(), settings=settings
        )

    def logs(self, id: str, follow: bool) -> Iterator[bytes]:
        start = 0
        while True:
            answer = self.ask("logs", id=id, start=start)
            if data := base64.b64decode(answer["data"]):
                start += len(data)
                yield data
            elif follow and answer["state"] == "running":
                time.sleep(0.2)
            else:
                return

    @contextmanager
    def showing(self, snapshot: Snapshot, hear: Hear, is_ending: bool) -> Iterator[None]:
        """Keep a view current while the block runs. Trouble with that never stops the work.

        If the cluster `is_ending` with the block, pages that are open get the last view first.
        """

        def update() -> None:
            with suppress(JobError):
                hear(self.ask("update", 5, view={"script": os.environ.get(PARENT_VARIABLE), **snapshot()}))

        update()
        try:
            with repeating(update, _UPDATE_SECONDS):
                yield
        finally:
            update()
            if is_ending:
                with suppress(JobError):
                    self.ask("wait_for_pages", 5)


def _code_of(script: Path) -> list[Path]:
    """A folder without `__init__.py` may hold data, so it counts as a package only if the code imports its name."""
    found = list({script, *filter(Path.is_file, script.parent.glob("*.py"))})
    folders = {path.name: path for path in script.parent.iterdir() if path.name != "shardmr"}
    wanted = {marker.parent.name for marker in script.parent.glob("*/__init__.py")}
    for path in found:  # which grows on the way
        wanted.update(_IMPORT.findall(path.read_text(errors="replace")))
        for name in wanted & folders.keys():
            found += filter(Path.is_file, folders.pop(name).rglob("*.py"))
    return found


@contextmanager
def scheduler_client(client: Any, timeout: float | None = None) -> Iterator[SchedulerClient]:
    """For asking about a cluster that is running already."""
    client = connect.default_client() if client is None else client
    if not connect.is_running_apart(client):
        raise UsageError(
            "This needs a scheduler that runs apart from this process. Give its address or its scheduler file, with "
            f"--scheduler, client= or {connect.CLUSTER_VARIABLE}."
        )
    with connect.dask_client(client, timeout=timeout) as (connected, _):
        yield SchedulerClient(connected)
