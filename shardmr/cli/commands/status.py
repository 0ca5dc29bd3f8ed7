import json
import sys
from dataclasses import replace
from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import printable
from shardmr.monitor import pages
from shardmr.monitor.status import (
    Counts,
    Status,
    failure_line,
    jobs_in,
    ledger_line,
    status_of,
    straggler_lines,
    view_of,
)
from shardmr.storage.commits import Ledger
from shardmr.storage.job_arrays import JobArray, in_ranges
from shardmr.storage.job_files import Folder
from shardmr.storage.location import Location


@click.command("status")
@click.argument("job", metavar="OUT|ID")
@option("--shards", "Also show each shard's ledger.", is_flag=True)
@option("--html", "Also save the dashboard's view, as one file.", metavar="FILE")
@option("--wait", "Wait for the end. The exit status is then 1 unless the job is done.", is_flag=True)
@options.as_json
@options.where
@options.storage_options
def command(
    job: str, shards: bool, html: str | None, wait: bool, as_json: bool, client: str | None, storage_options: Any
) -> None:
    """Show a job's state and ledger, from its output alone or by its id on a cluster.

    Several jobs in one folder are shown one by one; the JSON adds them up, and lists them under "jobs".

    $ shardmr status small/ --json
    """
    if shardmr.api.is_id(job, client):
        if shards:
            raise click.UsageError("--shards reads the job's records, so name its output folder in place of its id.")
        views = _on_cluster(job, client, wait, as_json)
        state = views[0]["state"]
    else:
        if wait:
            shardmr.attach(job, storage_options=storage_options)._wait(None)
        folder, files = jobs_in(Location.of(job, storage_options))
        found = [status_of(folder, each) for each in files]
        array = JobArray.in_folder(folder)
        state = (_show_array(found, array, folder, shards, as_json) if array else _show(found, shards, as_json)).state
        views = list(map(view_of, files)) if html else []
    if html:
        Location.of(html).write(pages.page(views, is_live=False).encode())
    sys.exit(int(wait and state != "done"))


def _show(found: list[Status], shards: bool, as_json: bool) -> Status:
    total = Status._sum(found)
    if as_json:
        jobs = [{name: value for name, value in status.to_json().items() if name != "outputs"} for status in found]
        click.echo(json.dumps({**total.to_json(), "jobs": jobs}, indent=2))
        return total
    for status in found:
        click.echo(status)
        for shard, commit in status._commits if shards else ():
            click.echo(f"  {printable(shard.name)}: {ledger_line(commit.ledger) if commit else 'not done'}")
    return total


def _show_array(found: list[Status], array: JobArray, folder: Folder, shards: bool, as_json: bool) -> Status:
    """As one job. Its counts are of the tasks that have begun."""
    total, missing, running = Status._sum(found), array.to_submit(folder), len(array.running())
    total = replace(
        total, state="running" if running else "interrupted" if array.absent and total.state == "done" else total.state
    )
    count = array.agreed["count"]
    tasks = {"count": count, "done": count - len(missing) - running, "running": running, "missing": in_ranges(missing)}
    if as_json:
        click.echo(json.dumps({**total.to_json(), "tasks": tasks}, indent=2))
        return total
    _show([total], shards, False)
    click.echo(f"  {tasks['done']:,} of {count:,} tasks are done" + f", and {running:,} running" * bool(running))
    if missing:
        click.echo(f"  Not begun, or stopped: --array={tasks['missing']}")
    return total


def _on_cluster(id: str, client: str | None, wait: bool, as_json: bool) -> list[dict[str, Any]]:
    """The job or script, and then a script's jobs."""
    from shardmr.cli.commands.jobs import plain
    from shardmr.cluster.scheduler_client import scheduler_client

    with scheduler_client(client) as scheduler:
        own = scheduler.wait(id) if wait else scheduler.find(id)
        views = [own, *(job for job in scheduler.ask("jobs") if job.get("script") == own["id"])]
    if as_json:
        click.echo(json.dumps({**plain(own), "jobs": list(map(plain, views[1:]))}, indent=2))
        return views
    for view in views:
        lines = [
            f"{view['state']}: {view['kind']} {view['id']}, {view['name']}" + f" to {view.get('out')}" * ("out" in view)
        ]
        if "ledger" in view:
            lines += [
                f"{view['shards_done']:,} of {view['shards']:,} shards"
                + f" in {view['stage']}" * (view["stage"] != "write")
            ]
            lines += Counts(*Ledger.from_json(view["ledger"]))._ledger_lines() * (view["stage"] == "write")
            lines += [*(failure_line(*failure) for failure in view["failures"][:5]), *straggler_lines(view)]
        lines += filter(None, [view.get("notice")])
        click.echo("\n  ".join([*lines, *(view["error"] or "").splitlines()]))
    return views
