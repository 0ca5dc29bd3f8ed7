from typing import Any

import click

import shardmr
from shardmr.cli import options, streams
from shardmr.cli.options import option
from shardmr.storage.shard_reader import ReadContext

_IN_A_ROW = 16  # so that handing over between threads costs little


@click.command("pcat")
@streams.inputs
@streams.listed
@streams.count
@option("-p --pool --workers workers", "Shards to read at once.", 8, type=click.IntRange(1))
@option("-s --shuffle", "Shuffle through a buffer of N samples.", type=click.IntRange(0), default=0, metavar="N")
@options.seed
@streams.output
def command(count: int | None, workers: int, shuffle: int, seed: int, **given: Any) -> None:
    """Read several shards at once into one tar. They take turns, so the order repeats.

    $ shardmr pcat -p 8 -s 1000 's3://bucket/train-{0000..0099}.tar' -o mixed.tar
    """
    source = streams.read(given)
    parts = shardmr.from_items(streams.parts_of(source))
    dataset = parts.interleave(lambda part: part.samples(ReadContext()), workers, workers, block_length=_IN_A_ROW)
    streams.write(streams.limited(dataset.shuffle(shuffle, seed) if shuffle else dataset, count), given, source)
