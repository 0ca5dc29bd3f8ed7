from typing import Any

import click

import shardmr
from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.common.errors import printable
from shardmr.monitor.progress import counted
from shardmr.sources.key_files import keys_in


@click.command("remove")
@options.sources
@option("--keys key_file", "A file with a key on each line, or a table with a column of keys.", metavar="FILE")
@option("-k --key named", "A key. Give it as often as needed.", metavar="KEY", multiple=True)
@option("--dry-run", "Say what would be removed.", is_flag=True)
@option("--cache-dir", "A cache of shards that an earlier release has filled.", metavar="FOLDER")
@options.cluster
@options.storage_options
def command(sources: tuple[str, ...], key_file: str | None, named: tuple[str, ...], quiet: bool, **given: Any) -> None:
    """Take samples out of their shards for good. If it is interrupted, run it again.

    $ shardmr remove raw/ --keys takedown.txt --dry-run
    """
    if not (key_file or named):
        raise click.UsageError("Name the samples, with --keys FILE or --key KEY.")
    keys = [*named, *(keys_in(key_file, "--keys", given["storage_options"]) if key_file else ())]
    removal = shardmr.remove(list(sources), keys, **given, progress=not quiet)
    failed = f", and {counted(removal.failed, 'failed sample')}" * bool(removal.failed)
    done = "Would remove" if given["dry_run"] else "Removed"
    click.echo(f"{done} {counted(removal, 'sample')} from {counted(len(removal.shards), 'shard')}{failed}")
    for shard, count in removal.shards.items():
        click.echo(printable(f"  {shard}: {count:,}"))
    for key in removal.missing:
        click.echo(printable(f"Not found: {key}"))
