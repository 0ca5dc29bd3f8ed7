from typing import Any

import click

from shardmr.cli import index_exports, options
from shardmr.cli.options import option
from shardmr.common.errors import UsageError
from shardmr.monitor.progress import counted
from shardmr.storage import index
from shardmr.storage.location import Location


@click.command("index")
@options.reading
@option("--wids", "Also write an index for wids, a JSON file.", metavar="FILE")
@option("--dali", "Also write an index for DALI here, a SHARD.idx for each shard.", metavar="FOLDER")
@options.storage_options
def command(wids: str | None, dali: str | None, **given: Any) -> None:
    """Index shards that have no commit records, so that a loader starts at once.

    The index is kept in ~/.cache/shardmr, or in SHARDMR_CACHE or --cache-dir, which hosts can share.

    $ shardmr index 'train-{0000..0099}.tar' --wids train.json
    """
    shards = [part.shard for part in options.read(given)._source.parts() if part.shard]
    if once := next((shard for shard in shards if shard.is_once), None):
        raise UsageError(f"{once.location} can be read only once, so an index is no use. Save it as a file first.")
    summaries = index.summarise(shards)
    if wids or dali:
        index_exports.check_direct(shards, summaries)
    if wids:
        index_exports.write_wids(shards, summaries, Location.of(wids, given["storage_options"]))
    if dali:
        index_exports.write_dali(shards, Location.of(dali, given["storage_options"]))
    click.echo(f"Indexed {counted(len(shards), 'shard')} and {counted(sum(s.count for s in summaries), 'sample')}")
