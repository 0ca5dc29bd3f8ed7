import sys
from contextlib import ExitStack
from pathlib import Path

import click

from shardmr.cli import options
from shardmr.engine import clusters
from shardmr.engine.desk import Desk, desk_of
from shardmr.engine.processes import cpu_count
from shardmr.errors import UsageError


@click.command("submit", context_settings={"ignore_unknown_options": True})
@click.argument("script", metavar="FILE.py", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", metavar="[-- ARGUMENTS...]", nargs=-1, type=click.UNPROCESSED)
@options.where
@click.option("-d", "--detach", is_flag=True, help="Print the id and return at once.")
def command(script: Path, arguments: tuple[str, ...], client: str | None, detach: bool) -> None:
    """Run a job script on the cluster, where it outlives this process.

    The Python files beside it go along, and its jobs use that cluster. Without --detach this shows its output, and
    exits with its status.

    \b
    Example:
      shardmr submit jobs/resize_images.py --scheduler tcp://head:8786 --detach -- /data/raw /data/small
    """
    client = client or clusters.default_client()
    if client == "inline":
        raise UsageError(f"submit needs a cluster. To run inline, use {clusters.VARIABLE}=inline python {script}")
    is_ours = not detach and (clusters.is_local(client) or clusters.would_start(client))
    with ExitStack() as stack:
        desk = (
            Desk(stack.enter_context(clusters.dask_client(client, cpu_count()))[0])
            if is_ours
            else stack.enter_context(desk_of(client))
        )
        id = desk.submit(script.absolute(), list(arguments))
        if detach:
            return click.echo(id)
        click.echo(f"Submitted {script.name} as {id}", err=True)
        try:
            for data in desk.logs(id, follow=True):
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
        except (KeyboardInterrupt, SystemExit):
            if not is_ours:
                click.echo(f"The script goes on. To stop it: shardmr cancel {id} --scheduler {client}", err=True)
                sys.exit(130)
            desk.ask("cancel", id=id)
            desk.wait(id)
            raise
        sys.exit(desk.find(id)["status"])
