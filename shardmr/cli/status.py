import json
from typing import Any

import click

from shardmr.cli import options
from shardmr.monitor.status import Status, ledger_line, statuses
from shardmr.storage.location import Location
from shardmr.storage.records import Ledger

_WORST_FIRST = ("failed", "vanished", "interrupted", "cancelled", "running", "done")


@click.command("status")
@click.argument("out")
@click.option("--shards", is_flag=True, help="Also show each shard's ledger.")
@options.as_json
@options.storage_options
def command(out: str, shards: bool, as_json: bool, storage_options: Any) -> None:
    """Show a job's state and ledger, while it runs or after, from its output alone.

    Several jobs in one folder are shown one by one; the JSON adds them up, and lists them under "jobs".

    \b
    Example:
      shardmr status small/ --json
    """
    found = statuses(Location.of(out, storage_options))
    if as_json:
        worst = min(found, key=lambda status: _WORST_FIRST.index(status.state))
        commits = {shard: commit for status in found for shard, commit in status._commits.items()}
        jobs = [{name: value for name, value in status.to_json().items() if name != "outputs"} for status in found]
        click.echo(
            json.dumps(
                {
                    **Status._of(
                        worst.state, commits, worst.error, "", Ledger.total(status._upstream for status in found)
                    ).to_json(),
                    "jobs": jobs,
                },
                indent=2,
            )
        )
        return
    for status in found:
        click.echo(status)
        for shard, commit in status._commits.items() if shards else ():
            click.echo(f"  {shard.name}: {ledger_line(commit.ledger) if commit else 'not done'}")
