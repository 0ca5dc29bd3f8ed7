import os
from typing import Any

import click

from shardmr.cli import index_exports, options
from shardmr.cli.options import option
from shardmr.common.errors import UsageError
from shardmr.monitor.progress import counted
from shardmr.run.gather.indexing import index_shards
from shardmr.storage.location import Location


@click.command("index")
@options.reading
@option("--beside", "Store the indexes beside the shards, where every host finds them.", is_flag=True)
@option("-o --output out", "Store them in this folder, for read(index=FOLDER).", metavar="FOLDER")
@option("--wids", "Also write an index for wids, a JSON file.", metavar="FILE")
@option("--dali", "Also write an index for DALI here, a SHARD.idx for each shard.", metavar="FOLDER")
@options.cluster
@options.storage_options
def command(beside: bool, out: str | None, wids: str | None, dali: str | None, **given: Any) -> None:
    """Index shards that have no commit records, so that a loader starts at once. Running it again does what is missing.

    Without --beside or -o, the indexes are kept for this host: in ~/.cache/shardmr, SHARDMR_CACHE or --cache-dir.

    $ shardmr index 's3://bucket/train-{0000..0099}.tar' --beside
    """
    if beside and out:
        raise UsageError("The indexes go to one place. Pass --beside or -o, and not both.")
    if out and (folder := Location.of(out)).is_local:
        os.makedirs(folder.url, exist_ok=True)
    shards = [part.shard for part in options.read(given, index=out or True)._source.parts() if part.shard]
    summaries = index_shards(shards, beside or bool(out), given["client"], not given["quiet"])
    if wids or dali:
        index_exports.check_direct(shards, summaries)
    if wids:
        index_exports.write_wids(shards, summaries, Location.of(wids, given["storage_options"]))
    if dali:
        index_exports.write_dali(shards, Location.of(dali, given["storage_options"]))
    click.echo(f"Indexed {counted(len(shards), 'shard')} and {counted(sum(s.count for s in summaries), 'sample')}")
