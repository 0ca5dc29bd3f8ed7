import json
import time
from typing import Any

import click

from shardmr.cli import options
from shardmr.cluster.scheduler_client import scheduler_client
from shardmr.common.errors import printable
from shardmr.monitor.progress import duration

_FOR_DRAWING = ("cells", "per_cell", "history", "names", "files", "tasks", "gpus", "as_of", "failed_earlier")


@click.command("jobs")
@options.where
@options.as_json
def command(client: str | None, as_json: bool) -> None:
    """List the jobs and submitted scripts of a cluster.

    $ shardmr jobs --scheduler tcp://head:8786
    """
    with scheduler_client(client) as scheduler:
        jobs, link = scheduler.ask("jobs"), scheduler.dashboard_link()
    if as_json:
        return click.echo(json.dumps(list(map(plain, jobs)), indent=2))
    if link:
        click.echo(f"Dask dashboard: {link}", err=True)
    click.echo(f"{'ID':<12}  {'KIND':<8}  {'STATE':<11}  {'AGE':>11}  {'SHARDS':>15}  NAME")
    for job in jobs:
        shards = f"{job['shards_done']:,}/{job['shards']:,}" if "shards" in job else ""
        age, name = (
            duration(max(time.time() - job["started"], 0)),
            job["name"] + f" to {job.get('out')}" * ("out" in job),
        )
        click.echo(f"{job['id']:<12}  {job['kind']:<8}  {job['state']:<11}  {age:>11}  {shards:>15}  {printable(name)}")


def plain(job: dict[str, Any]) -> dict[str, Any]:
    return {
        **{name: value for name, value in job.items() if name not in (*_FOR_DRAWING, "ledger")},
        **job.get("ledger", {}),
    }
