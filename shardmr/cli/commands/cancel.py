from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cluster.scheduler_client import scheduler_client


@click.command("cancel")
@click.argument("job", metavar="OUT|ID")
@options.where
@options.storage_options
def command(job: str, client: str | None, storage_options: Any) -> None:
    """Stop a job or a submitted script, from any process. Finished shards stay, and running it again resumes.

    $ shardmr cancel small/
    $ shardmr cancel 3f9c1a --scheduler tcp://head:8786
    """
    if not shardmr.api.is_id(job, client):
        handle = shardmr.attach(job, storage_options=storage_options)
        handle.cancel()
        return click.echo(handle.status())
    with scheduler_client(client) as scheduler:
        id = scheduler.find(job)["id"]
        scheduler.ask("cancel", id=id)
        click.echo(f"{id}: {scheduler.wait(id)['state']}")
