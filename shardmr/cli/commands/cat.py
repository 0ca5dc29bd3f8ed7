from collections.abc import Iterator
from typing import Any

import click

import shardmr
from shardmr.cli import options, streams
from shardmr.cli.options import option
from shardmr.common.errors import ShardError
from shardmr.monitor.progress import counted
from shardmr.sources.shards import ShardPart


@click.command("cat")
@streams.inputs
@streams.listed
@streams.count
@option("-s --skip", "Leave out this many samples first.", type=click.IntRange(0), default=0)
@option("--shuffle", "Shuffle through a buffer of N samples.", type=click.IntRange(0), default=0, metavar="N")
@options.seed
@option("--salvage", "Keep the whole samples before a shard's damage, and go on.", is_flag=True)
@streams.output
def command(count: int | None, skip: int, shuffle: int, seed: int, salvage: bool, **given: Any) -> None:
    """Join shards into one tar, in order.

    $ shardmr cat -c 10 'train-{0000..0009}.tar' > small.tar
    """
    dataset = source = streams.read(given)
    if salvage:
        dataset = shardmr.from_items(streams.parts_of(source)).interleave(_salvaged, 1)
    dataset = dataset.shuffle(shuffle, seed) if shuffle else dataset
    streams.write(streams.limited(dataset.skip(skip) if skip else dataset, count), given, source)


def _salvaged(part: ShardPart) -> Iterator[Any]:
    kept = 0
    try:
        for sample in part.shard.regrouped():
            yield sample
            kept += 1
    except ShardError as error:
        cause = str(error).partition(" Fetch ")[0]
        click.echo(f"Warning: {cause} Kept {counted(kept, 'whole sample')} before that; the rest is lost.", err=True)
