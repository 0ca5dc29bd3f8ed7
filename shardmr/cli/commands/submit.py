import sys
from contextlib import ExitStack
from pathlib import Path

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.cluster.config_file import would_start
from shardmr.cluster.connect import CLUSTER_VARIABLE, dask_client, default_client, is_local
from shardmr.cluster.scheduler_client import SchedulerClient, scheduler_client
from shardmr.common.errors import UsageError
from shardmr.processes.spawn import cpu_count


class _Submit(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} The script's own options go after --", ctx) from None


@click.command("submit", cls=_Submit)
@click.argument("script", metavar="FILE.py", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", metavar="[-- ARGUMENTS...]", nargs=-1, type=click.UNPROCESSED)
@options.where
@options.worker_timeout
@option("-d --detach", "Print the id and return at once.", is_flag=True)
def command(
    script: Path, arguments: tuple[str, ...], client: str | None, worker_timeout: float | None, detach: bool
) -> None:
    """Run a job script on the cluster, where it outlives this process.

    The Python files beside it go along, and its jobs use that cluster. Without --detach this shows its output, and
    exits with its status.

    $ shardmr submit jobs/resize_images.py --scheduler tcp://head:8786 --detach -- /data/raw /data/small
    """
    client = client or default_client()
    if client == "inline":
        raise UsageError(f"submit needs a cluster. To run inline, use {CLUSTER_VARIABLE}=inline python {script}")
    is_ours = not detach and (is_local(client) or would_start(client))
    with ExitStack() as stack:
        if is_ours:
            scheduler = SchedulerClient(stack.enter_context(dask_client(client, cpu_count()))[0])
        else:
            scheduler = stack.enter_context(scheduler_client(client, worker_timeout))
        id = scheduler.submit(script, list(arguments), worker_timeout)
        if is_ours:
            stack.callback(scheduler.ask, "forget", id=id)
        if detach:
            return click.echo(id)
        click.echo(
            f"Submitted {script.name} as {id}, to {'a local cluster' if is_local(client) else client}",
            err=True,
        )
        try:
            for data in scheduler.logs(id, follow=True):
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
        except (KeyboardInterrupt, SystemExit):
            if not is_ours:
                click.echo(f"The script goes on. To stop it: shardmr cancel {id} --scheduler {client}", err=True)
                sys.exit(130)
            scheduler.ask("cancel", id=id)
            scheduler.wait(id)
            raise
        sys.exit(scheduler.find(id)["status"])
