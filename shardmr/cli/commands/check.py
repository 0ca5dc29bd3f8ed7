import json
from typing import Any

import click

from shardmr.cli import options
from shardmr.cli.options import option
from shardmr.monitor.progress import counted
from shardmr.run.gather.verify import verify
from shardmr.storage.catalog import Catalog, locate


@click.command("check")
@options.sources
@option("--decode", "Also decode every field, pickles aside.", is_flag=True)
@options.as_json
@options.cluster
@options.storage_options
def command(
    sources: tuple[str, ...], decode: bool, as_json: bool, client: str | None, quiet: bool, storage_options: Any
) -> None:
    """Verify shards, against their commit records where they have any, and list what is wrong.

    Missing shards and unfinished jobs count as wrong. The exit status is 1 if anything is.

    $ shardmr check 's3://bucket/train-{0000..0999}.tar'
    """
    found = verify(Catalog(tuple(locate(sources, storage_options))), client, decode, not quiet)
    summary = (
        f"{counted(len(found.problems), 'problem') if found.problems else 'OK'}: checked {counted(found.shards, 'shard')} "
        f"({found.with_records:,} against commit records) and {counted(found.samples, 'sample')}"
    )
    click.echo(json.dumps(vars(found), indent=2) if as_json else "\n".join([*found.problems, summary]))
    click.get_current_context().exit(1 if found.problems else 0)
