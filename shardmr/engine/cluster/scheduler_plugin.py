"""shardmr's scheduler plugin. It holds the progress of jobs, serves their page and metrics, and runs submitted scripts.

Clients call it over the scheduler's own connection, so it has the cluster's TLS. Nothing can be changed over HTTP.
"""

import json
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from distributed import SchedulerPlugin
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from tornado.web import RequestHandler

from shardmr.engine.cluster import dask_internals
from shardmr.engine.cluster.scripts import Script
from shardmr.monitor import pages
from shardmr.storage.job_files import SILENT_SECONDS

_KEPT = 200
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

    def handle(self, request: str) -> str:
        verb, arguments = json.loads(request)
        return json.dumps(getattr(self, f"on_{verb}")(**arguments))

    def on_update(self, view: dict[str, Any]) -> dict[str, Any]:
        """Take a job's view. The answer says which of its tasks are running, and whether it is to stop."""
        self._views[view["id"]] = time.monotonic(), view
        ended = [job["id"] for job in self.on_jobs() if job["state"] != "running"] if len(self._views) > _KEPT else []
        for old in ended[: len(self._views) - _KEPT]:
            self._views.pop(old, None)
        running = [
            (int(number), seconds, worker)
            for key, seconds, worker in dask_internals.running_tasks(self._scheduler)
            if view["id"] in key and (number := key.split("-")[1]).isdigit()
        ]
        return {"running": running, "cancel": view["id"] in self._to_cancel}

    def on_jobs(self) -> list[dict[str, Any]]:
        views = []
        for heard, view in self._views.values():
            is_silent = view["state"] == "running" and time.monotonic() - heard > SILENT_SECONDS
            views.append({**view, "state": "vanished"} if is_silent else view)
        return sorted([*views, *(script.view() for script in self._scripts.values())], key=lambda view: view["started"])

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

    def get(self, ending: str) -> None:
        if ending == "/":
            return self.redirect("../shardmr")
        jobs = self._plugin.on_jobs()
        self.set_header("Content-Type", "application/json" if ending else "text/html; charset=utf-8")
        self.write(json.dumps(jobs) if ending else pages.page(jobs, is_live=True))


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
                f"shardmr_rank_{key}", f"A rank's {key.replace('_', ' ')}", labels=["job_id", "rank"]
            )
            for job in jobs:
                for rank in job.get("ranks", []):
                    family.add_metric([job["id"], str(rank["rank"])], rank[key])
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
