"""shardmr's scheduler plugin. It holds the progress of jobs, serves their page and metrics, and runs submitted scripts.

Clients call it over the scheduler's own connection, so it has the cluster's TLS. Nothing can be changed over HTTP.
"""

import asyncio
import inspect
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any, ClassVar

from distributed import SchedulerPlugin
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from tornado.iostream import StreamClosedError
from tornado.web import RequestHandler

from shardmr.cluster import dask_internals
from shardmr.cluster.scripts import Script
from shardmr.monitor import pages
from shardmr.storage.job_files import SILENT_SECONDS

_KEPT, _FIRST_CARDS = 200, 20
_RANK_SECONDS = 10.0  # of silence, after which a rank counts as gone. page.js has the same
_TICK_SECONDS, _PAGE_SECONDS = 0.05, 3.0
_COUNTERS = {
    "samples_read": "read", "samples_added": "added", "samples_written": "written", "samples_filtered": "filtered",
    "samples_failed": "failed", "shards_done": "shards_done", "bytes_written": "bytes",
}  # fmt: skip
_GAUGES = {
    "shards": "shards", "shards_running": "shards_running", "seconds_left": "left", "samples_per_second": "samples_per_second",
}  # fmt: skip


class JobsPlugin(SchedulerPlugin):
    name = "shardmr"
    latest: ClassVar["JobsPlugin | None"] = None

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._views: dict[str, tuple[float, dict[str, Any]]] = {}
        self._scripts: dict[str, Script] = {}
        self._to_cancel: set[str] = set()
        self._id, self._forgotten, self._endings = uuid.uuid4().hex, 0, 0
        self._pages: dict[str, tuple[float, int]] = {}
        """For each open page, when it last got news, and how many endings it knows of."""

    async def handle(self, request: str) -> str:
        verb, arguments = json.loads(request)
        answer = getattr(self, f"on_{verb}")(**arguments)
        return json.dumps(await answer if inspect.isawaitable(answer) else answer)

    def on_update(self, view: dict[str, Any]) -> dict[str, Any]:
        """Take a job's view. The answer says which of its tasks are running, why none is, and whether it is to stop."""
        notice = self._why_stalled(view.get("gpus", 0)) if view["state"] == "running" else None
        self._keep({**view, "notice": notice})
        self._endings += view["state"] != "running"
        running = [
            (int(number), seconds, worker)
            for key, seconds, worker in dask_internals.running_tasks(self._scheduler)
            if view.get("tasks") and view["tasks"] in key and (number := key.split("-")[1]).isdigit()
        ]
        return {
            "tasks": view.get("tasks"),
            "running": running,
            "notice": notice,
            "cancel": view["id"] in self._to_cancel,
        }

    def on_rank(self, card: dict[str, Any], report: dict[str, Any]) -> None:
        """Take a report from one rank of a loader. Its card lasts while any of the ranks runs."""
        now = time.time()
        view = (
            self._views[card["id"]][1]
            if card["id"] in self._views
            else {"started": now - report["seconds"], "ranks": []}
        )
        ranks = {**{own["rank"]: own for own in view["ranks"]}, report["rank"]: {**report, "heard": now}}
        is_running = any(own["state"] == "running" and now - own["heard"] < _RANK_SECONDS for own in ranks.values())
        self._keep({
            **view, **card, "kind": "loader", "state": "running" if is_running else "ended", "error": None,
            "seconds": now - view["started"], "as_of": now, "ranks": [ranks[rank] for rank in sorted(ranks)],
        })  # fmt: skip

    async def on_wait_for_pages(self) -> None:
        """Return once every open page knows how each job has ended."""
        for _ in range(int(_PAGE_SECONDS / _TICK_SECONDS)):
            if all(
                known == self._endings or time.monotonic() - last > _PAGE_SECONDS
                for last, known in self._pages.values()
            ):
                return
            await asyncio.sleep(_TICK_SECONDS)

    async def send_news(self, page: str, count: int, send: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
        """Answer a page after a second, or as soon as a job ends. Timers in the page would stall in a hidden tab."""
        for _ in range(int(1 / _TICK_SECONDS)):
            if self._pages.get(page, (0, -1))[1] != self._endings:
                break
            await asyncio.sleep(_TICK_SECONDS)
        endings = self._endings
        await send(self.news(count))
        self._pages = {name: own for name, own in self._pages.items() if time.monotonic() - own[0] < _PAGE_SECONDS}
        self._pages[page] = time.monotonic(), endings

    def news(self, count: int) -> dict[str, Any]:
        """The latest so many cards, with all that run. A script's jobs come with it."""
        jobs = self.on_jobs()
        cards = [job for job in jobs if job.get("script") not in self._scripts]
        shown = {job["id"] for at, job in enumerate(reversed(cards)) if at < count or job["state"] == "running"}
        return {
            "jobs": [job for job in jobs if not shown.isdisjoint((job["id"], job.get("script")))],
            "older": len(cards) - len(shown), "forgotten": self._forgotten, "cluster": self._id,
        }  # fmt: skip

    def _keep(self, view: dict[str, Any]) -> None:
        self._views[view["id"]] = time.monotonic(), view
        if len(self._views) > _KEPT:
            ended = [job["id"] for job in self.on_jobs() if job["state"] != "running" and job["id"] in self._views]
            for old in ended[: len(self._views) - _KEPT]:
                del self._views[old]
                self._forgotten += 1

    def _why_stalled(self, gpus: float) -> str | None:
        workers = list(dask_internals.worker_states(self._scheduler))
        if not workers:
            return "The cluster has no workers, so nothing can run. Start one, or look at the batch queue."
        if all(own < gpus for _, own in workers):
            return f'No worker has the GPUs that this needs. Start one with --resources "GPU={max(gpus, 1):g}".'
        if all(status == "paused" for status, _ in workers):
            return "Dask has paused every worker, since each is near its memory limit."
        return None

    def on_jobs(self) -> list[dict[str, Any]]:
        views = []
        for heard, view in self._views.values():
            is_silent = view["state"] == "running" and time.monotonic() - heard > (
                _RANK_SECONDS if view.get("kind") == "loader" else SILENT_SECONDS
            )
            views.append({**view, "state": "vanished"} if is_silent else view)
        return sorted([*views, *(script.view() for script in self._scripts.values())], key=lambda view: view["started"])

    def on_token(self) -> str | None:
        return dask_internals.token_of(self._scheduler)

    def on_prefix(self) -> str:
        return dask_internals.dashboard_prefix(self._scheduler)

    def on_submit(self, **submission: Any) -> str:
        script = Script(self._scheduler, **submission)
        self._scripts[script.id] = script
        return script.id

    def on_logs(self, id: str, start: int) -> dict[str, Any]:
        return self._scripts[id].logs(start)

    def on_cancel(self, id: str) -> None:
        self._to_cancel.add(id)
        if id in self._scripts:
            self._scripts[id].cancel()

    def on_forget(self, id: str) -> None:
        self._scripts.pop(id).close()

    async def close(self) -> None:
        for script in self._scripts.values():
            script.close()


class _Page(RequestHandler):
    def initialize(self, plugin: JobsPlugin) -> None:
        self._plugin = plugin

    async def get(self, ending: str) -> None:
        if ending == "/":
            return self.redirect("../shardmr")
        self.set_header("Content-Type", "application/json" if ending else "text/html; charset=utf-8")
        if not ending:
            self.write(pages.page(is_live=True, **self._plugin.news(_FIRST_CARDS)))
        elif page := self.get_argument("page", ""):
            count = int(text) if (text := self.get_argument("count", "")).isdecimal() else _FIRST_CARDS
            with suppress(StreamClosedError):  # the tab was closed
                await self._plugin.send_news(page, count, lambda news: self.finish(json.dumps(news)))
        else:
            self.write(json.dumps(self._plugin.on_jobs()))


class _Metrics:
    def collect(self) -> Iterator[Any]:
        jobs = JobsPlugin.latest.on_jobs() if JobsPlugin.latest else []
        rows = [([job["id"], job["name"]], {**job, **job["ledger"]}) for job in jobs if "ledger" in job]
        for names, kind in ((_COUNTERS, CounterMetricFamily), (_GAUGES, GaugeMetricFamily)):
            for name, key in names.items():
                family = kind(f"shardmr_{name}", f"A job's {name.replace('_', ' ')}", labels=["job_id", "name"])
                for labels, values in rows:
                    family.add_metric(labels, values[key] or 0)
                yield family
        stages = CounterMetricFamily("shardmr_stage_seconds", "Task time by stage", labels=["job_id", "name", "stage"])
        for labels, values in rows:
            for stage, seconds in values["stages"].items():
                stages.add_metric([*labels, stage], seconds)
        yield stages
        for key in ("steps_per_second", "wait_share"):
            family = GaugeMetricFamily(
                f"shardmr_rank_{key}", f"A rank's {key.replace('_', ' ')}", labels=["job_id", "rank", "loader"]
            )
            for job in jobs:
                for rank in job.get("ranks", []):
                    family.add_metric([job["id"], str(rank["rank"]), rank.get("loader", "")], rank[key])
            yield family


def install(dask_scheduler: Any) -> None:
    """Doing it again changes nothing, but links the page from a dashboard that has been started since."""
    if JobsPlugin.name not in dask_scheduler.plugins:
        dask_scheduler.add_plugin(plugin := JobsPlugin(dask_scheduler), name=JobsPlugin.name)
        dask_internals.add_request_handler(dask_scheduler, "shardmr", plugin.handle)
        dask_internals.add_page(dask_scheduler, (r"(?:/.*)?/shardmr(|/|\.json)", _Page, {"plugin": plugin}))
        is_first, JobsPlugin.latest = JobsPlugin.latest is None, plugin
        if is_first:
            REGISTRY.register(_Metrics())
    dask_internals.link_page(dask_scheduler, "shardmr")
