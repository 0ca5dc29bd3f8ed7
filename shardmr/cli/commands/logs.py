import sys

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.cluster.scheduler_client import scheduler_client
from shardmr.common.errors import UsageError


@click.command("logs")
@click.argument("id")
@options.where
@option("-f --follow", "Go on until the script ends, and exit with its status.", is_flag=True)
def command(id: str, client: str | None, follow: bool) -> None:
    """Print what a submitted script has printed. ID is its own, or that of one of its jobs.

    $ shardmr logs 3f9c1a --scheduler tcp://head:8786 --follow
    """
    with scheduler_client(client) as scheduler:
        job = scheduler.find(id)
        script = job["id"] if job["kind"] == "script" else job["script"]
        if script is None:
            raise UsageError(
                f"The job {id} was not started by `shardmr submit`, so its output is where it was started."
            )
        for data in scheduler.logs(script, follow):
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
        sys.exit(scheduler.find(script)["status"] if follow else 0)
